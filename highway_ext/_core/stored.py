"""What the modules and files that hold stored state share.

A pickle names a class or a function by its module. So each one that a pickle can hold has a public
path: its public name, or else a name in `highway_ext.stored`. Then files can move freely.
"""

import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from . import migrations, torch_private
from .operators import untraced

_Named = TypeVar("_Named", bound=Callable[..., Any])

PARTS: dict[str, Any] = {}  # what `highway_ext.stored` holds
_VERSION_KEY = "pickle_version"
_UNREAD = "_unread_state"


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


for _name, _part in migrations.KEPT.items():
    stored_as(_name)(_part)


def are_tensors_unread() -> bool:
    """Whether the tensors that `__setstate__` is given have yet to receive their values.

    In the format of `_use_new_zipfile_serialization=False`, `torch.load` reads the values after it
    has built every object. Whatever needs them must then wait for the object's first use. A tensor
    does not show this on every device, so the call stack is asked.
    """
    frame, legacy_load = inspect.currentframe(), torch_private.legacy_load.__code__
    while frame is not None and frame.f_code is not legacy_load:
        frame = frame.f_back
    return frame is not None


def require_version(what: str, found: object, known: int) -> None:
    if found != known:
        raise ValueError(
            f"{what} was stored in format version {found!r}, but this highway_ext reads version "
            f"{known}. Upgrade highway_ext."
        )


class Versioned:
    """Pickles its attributes with a version. List it ahead of `nn.Module` among the bases."""

    _PICKLE_VERSION: ClassVar[int] = 2  # A pickle that has no such entry is of version 1.

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__() if isinstance(self, nn.Module) else vars(self)  # type: ignore[misc]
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


class RestoredFromValues:
    """An object, other than a module, whose `_restore` reads the values of its pickled tensors.

    If they have none yet, it sets the state aside until any attribute is first used.
    """

    @abstractmethod
    def _restore(self, state: dict[str, Any]) -> None:
        """Checks `state`, and sets the attributes from it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        if are_tensors_unread():
            vars(self)[_UNREAD] = state
            kind: type = type(self)
            self.__class__ = _waiting(kind)
        else:
            self._restore(state)


@functools.cache
def _waiting(kind: Any) -> Any:
    """Returns the class that a `kind` has until its first use. Later uses then cost nothing."""

    def restore(self: Any) -> None:
        attributes = object.__getattribute__(self, "__dict__")
        if not are_tensors_unread() and (state := attributes.get(_UNREAD)) is not None:
            restored = object.__new__(kind)  # If the state is damaged, `self` goes on waiting.
            restored._restore(state)
            attributes.update(vars(restored))
            attributes.pop(_UNREAD, None)
            self.__class__ = kind

    def __getattribute__(self: Any, name: str) -> Any:
        untraced(restore)(self)
        return object.__getattribute__(self, name)

    return type(kind.__name__, (kind,), {"__getattribute__": __getattribute__})


class FixedDtypes(Versioned, nn.Module):
    """A module whose tensors follow it from device to device, but keep their dtypes."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        return super()._apply(move, recurse)
