"""The base of the objects that we set as a module's `forward`, on the instance.

PyTorch's forward hooks would not do, since they miss a direct call of `module.forward(x)`.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._core.stored import Versioned, stored_as


@stored_as("Forward")
class Forward(Versioned):
    """Runs the forward that it has replaced, or else that of the module's class."""

    def __init__(self, module: nn.Module, replaced: Callable[..., Any] | None) -> None:
        self.module, self.replaced = module, replaced

    @property
    def _changes_nothing(self) -> bool:
        """Whether code that stands for the module's class may skip this forward."""
        return self.replaced is None

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The forward underneath, where `inspect.signature` looks for it."""
        return self.replaced or type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


def has_foreign_forward(module: nn.Module) -> bool:
    """Returns whether code that is not ours has replaced its forward on the instance."""
    forward = vars(module).get("forward")
    while isinstance(forward, Forward):
        forward = forward.replaced
    return forward is not None
