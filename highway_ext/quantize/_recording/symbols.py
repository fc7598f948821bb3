"""Sizes that note what is computed from them, so that a graph serves inputs of other sizes.

Arithmetic on a symbol adds a node. Any use that needs its value, such as a branch, adds a guard.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from .._graphs.functions import ARITHMETIC, COMPARISONS, function_named
from .._graphs.templates import Ref


class Notes(Protocol):
    def computed(self, target: str, args: tuple[Any, ...], value: Any) -> Any:
        """Adds a node, and returns a symbol for its value."""

    def guard(self, symbol: Any) -> None:
        """Makes the graph depend on the symbol's value."""


class Symbol:
    """It passes for a number: `isinstance` says so, and torch's functions accept it."""

    def __init__(self, notes: Notes, ref: Ref, value: Any) -> None:
        self.notes, self.ref, self.value = notes, ref, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    def known(self) -> Any:
        self.notes.guard(self)
        return self.value

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __deepcopy__(self, memo: Any) -> "Symbol":
        return self


def _computing(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            if any(isinstance(other, torch.Tensor) for other in others):
                return NotImplemented
            own = f"__{'r' * reflected}{name}__"  # As in `[x] * size`.
            return getattr(self.known(), own)(*others)
        args = (*others, self) if reflected else (self, *others)
        value = function_named(f"number.{name}")(*map(concrete, args))
        result = self.notes.computed(f"number.{name}", args, value)
        return result.known() if type(value) is bool and isinstance(result, Symbol) else result

    return method


def _knowing(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self.known(), *others)


for _name in *ARITHMETIC, *COMPARISONS, "neg", "abs", "floor", "ceil", "round":
    setattr(Symbol, f"__{_name}__", _computing(_name))
for _name in ARITHMETIC:
    setattr(Symbol, f"__r{_name}__", _computing(_name, reflected=True))
for _function in int, float, hash, str, repr, format, divmod:
    setattr(Symbol, f"__{_function.__name__}__", _knowing(_function))


class _Integer(Symbol, torch.SymInt):  # type: ignore[misc]
    def __index__(self) -> int:
        return int(self.known())


class _Real(Symbol, torch.SymFloat):  # type: ignore[misc]
    pass


def symbol(notes: Notes, ref: Ref, value: Any) -> Symbol:
    return (_Real if isinstance(value, float) else _Integer)(notes, ref, value)


def concrete(value: Any) -> Any:
    """Puts each symbol's value in its place, without a guard. What holds none is not copied."""
    if isinstance(value, Symbol):
        return value.value
    if isinstance(value, slice):
        return slice(*concrete((value.start, value.stop, value.step)))
    if not isinstance(value, (tuple, list, dict)):
        return value
    old = list(value.values() if isinstance(value, dict) else value)
    new = [concrete(item) for item in old]
    if all(first is second for first, second in zip(old, new, strict=True)):
        return value
    if isinstance(value, dict):
        return type(value)(zip(value, new, strict=True))
    return type(value)(*new) if hasattr(value, "_fields") else type(value)(new)
