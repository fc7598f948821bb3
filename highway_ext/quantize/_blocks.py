"""Gives a module a subclass of its own class, which runs its program where that can serve."""

import copy
import functools
from typing import Any

from torch import fx, nn

from .._core.stored import stored_as
from ._graphs.code import Miss
from ._model import Planned


@stored_as("new_block")
def _new_block(original: type, is_model: bool, entry: str = "forward") -> nn.Module:
    return object.__new__(_subclass_of(original, is_model, entry))


@stored_as("as_block")
def _as_block(module: nn.Module, is_model: bool) -> nn.Module:
    make_block(module, is_model=is_model)
    return module


def _deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A class's own `__deepcopy__` may build a new module, which would have no program."""
    twin = memo[id(self)] = object.__new__(type(self))
    vars(twin).update(copy.deepcopy(vars(self), memo))
    return twin


@functools.cache
def _subclass_of(original: Any, is_model: bool, entry: str) -> type[nn.Module]:
    """`entry` names the method that serves as the module's forward."""
    python = getattr(original, entry)

    @functools.wraps(python)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_model:
            self._require_own_plan()
        if self._program is not None:
            output = self._program(self, args, kwargs)
            if not isinstance(output, Miss):
                return output
        return python(self, *args, **kwargs)

    def train(self: Any, mode: bool = True) -> Any:
        """A quantized model stays in eval mode, since its batch norms have been folded."""
        return original.train(self, False)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        if not isinstance(self, fx.GraphModule):
            return _new_block, (original, is_model, entry), self.__getstate__()
        # Each GraphModule has a class of its own, which pickle cannot name.
        twin = object.__new__(original)
        vars(twin).update(self.__getstate__())
        return _as_block, (twin, is_model)

    # Libraries look a model up by the name and the module of its class.
    members = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {
        "forward": forward,
        "train": train,
        "_program": None,
        "_made_from": (original, entry),
    }
    members["__reduce_ex__"] = reduce
    if hasattr(original, "__deepcopy__"):
        members["__deepcopy__"] = _deepcopy
    bases = (Planned, original) if is_model else (original,)
    return type(original)(original.__name__, bases, members)  # type: ignore[no-any-return]


def make_block(module: nn.Module, *, is_model: bool = False) -> None:
    original, entry = vars(type(module)).get("_made_from", (type(module), "forward"))
    module.__class__ = _subclass_of(original, is_model, entry)


def adopt_forwards(model: nn.Module) -> None:
    """Moves into its class any method that a module has taken as its forward, as fusing may do."""
    for module in model.modules():
        forward: Any = vars(module).get("forward")
        entry = getattr(forward, "__name__", "")
        kind: Any = type(module)
        is_method = hasattr(kind, entry) and forward == getattr(module, entry)
        if is_method and entry != "forward":
            del module.forward
            module.__class__ = _subclass_of(kind, False, entry)
