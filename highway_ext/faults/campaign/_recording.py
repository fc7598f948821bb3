"""Notes what a function does with tensors, in terms that are the same on every device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._core import torch_private
from ..._core.models import tensors_in
from .._structures import tensors_of

_MOVES = frozenset(["to", "cpu", "cuda", "contiguous", "type_as"])
_READS = frozenset(
    ["item", "tolist", "numpy", "equal", "allclose", "is_nonzero"]
    + [f"__{name}__" for name in ("bool", "int", "float", "index", "array", "contains")]
)
_PLAIN = bool, int, float, complex, str, slice, torch.dtype, type(None), type(Ellipsis)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Does what `tree_map` does, faster: that alone would take longer than a GPU's whole pass."""
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, item) for item in value])
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    is_leaf = type(value) in _PLAIN or isinstance(value, Tensor)
    return function(value) if is_leaf else torch_private.tree_map(function, value)


class Reads(TorchFunctionMode):
    """Notes whether Python sees any tensor's values. It costs far less than a Recording."""

    has_seen_values = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.has_seen_values |= getattr(func, "__name__", None) in _READS
        return func(*args, **(kwargs or {}))


class Recording(TorchFunctionMode):
    """Runs `function(*inputs)` once. The values of `known` tensors are accounted for elsewhere."""

    def __init__(
        self,
        function: Callable[..., Any],
        *inputs: Any,
        known: Iterable[tuple[str, Tensor]] = (),
    ) -> None:
        super().__init__()
        self.steps: list[str] = []
        self.constants: list[Tensor] = []  # any other tensors that it used, but did not make
        self.reads_values = False  # whether Python saw a value that depends on the inputs
        self._names: dict[int, tuple[str, Tensor]] = {id(t): (name, t) for name, t in known}
        self._dependent: set[int] = set()
        self._name(tensors_of(inputs), "input", dependent=True)
        with self:
            output = function(*inputs)
        self.steps.append(repr([self._described(t) for t in tensors_of(output)]))
        self._names.clear()

    def _name(self, tensors: list[Tensor], name: str, dependent: bool) -> None:
        # Holding a tensor keeps its id from being used again.
        self._names |= {id(t): (f"{name}.{n}", t) for n, t in enumerate(tensors)}
        if dependent:
            self._dependent.update(map(id, tensors))

    def _described(self, value: Any) -> str:
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, _PLAIN) else type(value).__name__
        if id(value) not in self._names:
            self._name([value], f"constant{len(self.constants)}", dependent=False)
            self.constants.append(torch.func.debug_unwrap(value))  # It may not leave a vmap.
        return self._names[id(value)][0]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", type(func).__name__)
        made = [args[0]] if name == "__setitem__" else tensors_in(result)
        if not made and name not in _READS:
            return result
        given: list[Any] = []
        _mapped(given.append, (args, kwargs))
        dependent = not self._dependent.isdisjoint(map(id, given))
        if not made:
            self.reads_values |= dependent
        elif name in _MOVES and result.dtype == args[0].dtype:
            self._names[id(result)] = self._described(args[0]), result
            if id(args[0]) in self._dependent:
                self._dependent.add(id(result))
        else:
            options = {k: v for k, v in (kwargs or {}).items() if v is not None and k != "device"}
            arguments = _mapped(self._described, (args, options))
            self.steps.append(f"{name}{arguments} {[t.dtype for t in made]}")
            self._name(made, f"step{len(self.steps)}", dependent)
        return result
