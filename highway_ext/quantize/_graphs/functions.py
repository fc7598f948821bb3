"""The functions that a graph may call, by name.

A graph may come from a file, so these only compute: none opens a file or calls what it is given.
A name that starts with a dot is a method or a property of a tensor.
"""

import functools
import math
import operator
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PROPERTIES = {
    *(".shape", ".ndim", ".dtype", ".device", ".layout", ".is_cuda", ".is_cpu", ".is_meta"),
    *(".is_sparse", ".is_nested", ".is_quantized", ".requires_grad", ".T", ".mT", ".H", ".mH"),
    *(".data", ".real", ".imag"),
}
# These ask about a tensor without reading it, and an 8-bit copy gives the same answers.
QUERIES = {
    *(".size", ".dim", ".numel", ".device", ".is_cuda", ".is_cpu", ".is_meta", ".dtype"),
}
# These pick elements by their values, so a small error may change which ones, or how many.
_SELECTIONS = {
    *("topk", "sort", "argsort", "argmax", "argmin", "nonzero", "argwhere", "unique"),
    *("unique_consecutive", "masked_select", "multinomial", "nms"),
}
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
_OPERATORS = [
    *(prefix + name for name in [*ARITHMETIC, "div", "matmul"] for prefix in ("", "r", "i")),
    *(*COMPARISONS, "neg", "pos", "abs", "invert", "getitem", "setitem"),
]
_NAMESPACES = {
    "F": F,
    "torch": torch,
    "fft": torch.fft,
    "linalg": torch.linalg,
    "special": torch.special,
}
_NOT_METHODS = ("_", "register_", "apply_", "map")
_PYTHON_MODULES = ("torch.functional", "torch.nn.functional")


def _computes(name: str, function: Any) -> bool:
    is_native = isinstance(function, BuiltinFunctionType)
    if name.startswith(("_", "set_", "from_", "import_", "fork", "init_")):
        return False
    return is_native or getattr(function, "__module__", None) in _PYTHON_MODULES


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    table = {
        f"{prefix}.{name}": function
        for prefix, namespace in _NAMESPACES.items()
        for name, function in vars(namespace).copy().items()
        if callable(function) and _computes(name, function)
    }
    for name in *ARITHMETIC, *COMPARISONS, "neg", "abs":
        table[f"number.{name}"] = getattr(operator, f"__{name}__")
    return table | {"number.floor": math.floor, "number.ceil": math.ceil, "number.round": round}


@functools.cache
def _methods() -> frozenset[str]:
    public = [name for name in dir(Tensor) if not name.startswith(_NOT_METHODS)]
    names = [*public, *(f"__{name}__" for name in _OPERATORS)]
    return frozenset(f".{name}" for name in names if callable(getattr(Tensor, name, None)))


@functools.cache
def _names() -> dict[Any, str]:
    methods = {getattr(Tensor, name[1:]): name for name in sorted(_methods())}
    return methods | {function: name for name, function in reversed(_functions().items())}


def name_of(function: Any) -> str | None:
    """Names what a TorchFunctionMode was given, or returns None if a graph may not call it."""
    own = getattr(function, "__name__", "")
    if own == "__get__":
        name = f".{getattr(function.__self__, '__name__', '')}"
        return name if name in PROPERTIES else None
    is_tensors = getattr(function, "__qualname__", "").startswith(("TensorBase.", "Tensor."))
    return f".{own}" if is_tensors and is_method(f".{own}") else _names().get(function)


def function_named(name: str) -> Callable[..., Any]:
    return _functions()[name]


def is_method(name: str) -> bool:
    return name in _methods()


def label_of(name: str) -> str:
    """Returns "add" for `torch.add`, `.add_` and `.__add__`."""
    return name.rpartition(".")[2].strip("_")


def is_selection(function: Any, args: Any) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    if name == "__getitem__":
        indices = args[1] if isinstance(args[1], tuple) else args[1:]
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in indices)
    return name in _SELECTIONS or (name == "where" and len(args) == 1)
