"""Checks of the module's own arguments. What reaches an operator is checked there, in C++."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_DIRECTIONS = ("forward", "backward", "alternating", "bidirectional")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_SIZE = 2**24  # kMaxSize in csrc/lstm/checks.cpp


def _complaint(name: str, value: object, expected: str) -> str:
    return f"HighwayLSTM: {name} is {value!r}, but {expected} is expected"


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)


def size(name: str, value: int) -> int:
    if not _is_integer(value):
        raise TypeError(_complaint(name, value, "an integer"))
    if not 1 <= value <= _MAX_SIZE:
        raise ValueError(_complaint(name, value, f"a value from 1 to {_MAX_SIZE}"))
    return int(value)


def flag(name: str, value: bool) -> bool:
    if value not in (False, True):
        raise TypeError(_complaint(name, value, "True or False"))
    return bool(value)


def probability(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(_complaint(name, value, "a number"))
    if not 0 <= float(value) <= 1:
        raise ValueError(_complaint(name, value, "a probability from 0 to 1"))
    return float(value)


def direction(value: str) -> str:
    if not isinstance(value, str) or value.lower() not in _DIRECTIONS:
        raise ValueError(_complaint("direction", value, f"one of {_DIRECTIONS}"))
    return value.lower()


def dtype(value: torch.dtype | None) -> None:
    if value is not None and value not in _DTYPES:
        raise TypeError(_complaint("dtype", value, f"one of {_DTYPES}"))


def input(value: object, lengths: object) -> None:
    if isinstance(value, PackedSequence):
        if lengths is not None:
            raise ValueError(
                "HighwayLSTM: lengths is given, but a PackedSequence carries its own lengths"
            )
    elif not isinstance(value, Tensor):
        raise TypeError(_complaint("input's type", type(value), "a Tensor or a PackedSequence"))
    elif value.is_nested or value.layout != torch.strided:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(_complaint("input's layout", kind, "a dense tensor"))
    elif value.dim() not in (2, 3):
        raise ValueError(_complaint("input's shape", list(value.shape), "a 2-D or 3-D tensor"))


def state(hx: object, shape: tuple[int, ...]) -> None:
    if hx is None:
        return
    if not isinstance(hx, (tuple, list)):
        raise TypeError(_complaint("hx's type", type(hx), "a pair of tensors (h_0, c_0)"))
    if len(hx) != 2 or not all(isinstance(part, Tensor) for part in hx):
        held = [type(part).__name__ for part in hx]
        raise TypeError(_complaint("hx", held, "a pair of tensors (h_0, c_0)"))
    for name, part in zip(("h_0", "c_0"), hx, strict=True):
        if part.shape != shape:
            raise ValueError(
                f"HighwayLSTM: {name} has shape {list(part.shape)}, but {list(shape)} is expected"
            )


def lengths(value: Any) -> Tensor:
    """Returns the lengths as a tensor: a list, an array or a number becomes one on the host."""
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if _is_integer(value):
        value = [value]
    if not isinstance(value, (list, tuple, range)):
        raise TypeError(_complaint("lengths", value, "a list or a tensor of integers"))
    for row, length in enumerate(value):
        if not (
            _is_integer(length) or (isinstance(length, Tensor) and _is_integer(length.tolist()))
        ):
            raise TypeError(_complaint(f"lengths[{row}]", length, "an integer"))
        if not isinstance(length, Tensor) and abs(int(length)) >= 2**63:
            raise ValueError(_complaint(f"lengths[{row}]", length, "at most the number of steps"))
    return torch.tensor(value, dtype=torch.int64, device="cpu")
