"""Notices the state that a forward keeps in Python, which a graph would freeze."""

from typing import Any

from torch import nn

from ..._core import torch_private
from ..._core.models import version_of
from .symbols import concrete

# The recording itself sets these.
_INTERCEPTED = ("forward", "_compiled_call_impl")


def _held(value: Any, depth: int = 2) -> list[Any]:
    """Lists a value and the objects that it holds, so that a change to any of them shows."""
    parts: Any = ()
    if depth and isinstance(value, (list, set)):
        parts = value
    elif depth and isinstance(value, dict):
        parts = value.values()
    elif depth and not callable(value) and type(value).__module__ != "torch":
        parts = getattr(value, "__dict__", {}).values()
    return [value, *(each for part in parts for each in _held(part, depth - 1))]


def _state_of(module: nn.Module) -> list[tuple[Any, int]]:
    values = (value for name, value in vars(module).items() if name not in _INTERCEPTED)
    held = [each for value in values for each in _held(value)]
    with torch_private.without_function_modes():
        return [(each, version_of(each)) for each in held]


class States:
    def __init__(self, model: nn.Module) -> None:
        self._seen = {module: _state_of(module) for module in model.modules()}

    def has_changed(self, module: nn.Module) -> bool:
        """Whether any attribute has been set, or any container changed, since the last question."""
        old, new = self._seen[module], _state_of(module)
        self._seen[module] = new
        return [(id(a), b) for a, b in old] != [(id(a), b) for a, b in new]


def forget_symbols(module: nn.Module) -> None:
    """Puts numbers in the place of the symbols that a forward has stored."""
    for name, value in vars(module).items():
        if (plain := concrete(value)) is not value:
            vars(module)[name] = plain
