"""What the modules and files that hold stored state share.

A pickle names a class or a function by its module. So each one that a pickle can hold has a public
path: its public name, or else a name in `highway_ext.stored`. Then files can move freely.
"""

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from . import migrations

_Named = TypeVar("_Named", bound=Callable[..., Any])

PARTS: dict[str, Any] = {}  # what `highway_ext.stored` holds
_VERSION_KEY = "pickle_version"


def publish(names: dict[str, Any]) -> None:
    """Given a public module's globals, makes it the home of all that it exports."""
    for name in names["__all__"]:
        if callable(names.get(name)):
            names[name].__module__ = names["__name__"]


def stored_as(name: str) -> Callable[[_Named], _Named]:
    """Gives a private class or function the public path `highway_ext.stored.<name>`, for good."""

    def register(part: _Named) -> _Named:
        part.__module__, part.__qualname__ = "highway_ext.stored", name
        PARTS[name] = part
        return part

    return register


def require_version(what: str, found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"{what} was stored in format version {found!r}, but this highway_ext reads version "
            f"{known}. Upgrade highway_ext."
        )


class Versioned:
    """Pickles its attributes with a version. List it ahead of `nn.Module` among the bases."""

    _PICKLE_VERSION: ClassVar[int] = 2  # Version 1 is the first release's, which has no such entry.

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() if isinstance(self, nn.Module) else vars(self)  # type: ignore[misc]
        return {**state, _VERSION_KEY: self._PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = dict(state)
        version = attributes.pop(_VERSION_KEY, 1)
        if version != 1:
            require_version(type(self).__name__, version, self._PICKLE_VERSION)
        if isinstance(self, nn.Module):
            super().__setstate__(attributes)  # type: ignore[misc]
        else:
            vars(self).update(attributes)
        if version == 1:
            migrations.upgrade(self)


class FixedDtypes(Versioned, nn.Module):
    """Its tensors follow it from device to device, but not to another dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)
