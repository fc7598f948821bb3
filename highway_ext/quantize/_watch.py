"""Notices the changes to a model that its program would ignore."""

import copy
import operator
from itertools import repeat
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._core.stored import Versioned, stored_as
from ._graphs.templates import PRIMITIVES


def is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return type(value) in PRIMITIVES and value == value  # NaN would always seem to have changed.


def _is_setting(name: str, value: Any) -> bool:
    if type(value) is dict and not name.startswith("_"):
        return is_plain(list(value.values()))
    is_function = isinstance(value, (FunctionType, BuiltinFunctionType))
    return (is_plain(value) or is_function) and name not in ("training", "forward")


def _settings_of(holder: Any) -> dict[str, Any]:
    return {k: copy.deepcopy(v) for k, v in vars(holder).items() if _is_setting(k, v)}


def _inherited_by(module: nn.Module) -> list[str]:
    """Returns the names of the settings that the module has only from its class."""
    kinds = [kind for kind in type(module).__mro__ if not issubclass(nn.Module, kind)]
    names = {name for kind in kinds for name, value in vars(kind).items() if is_plain(value)}
    return sorted(name for name in names if name[0] != "_" and name not in vars(module))


def _is_configuration(value: Any) -> bool:
    """Whether an attribute holds further settings, as Hugging Face's `config` does."""
    is_other = callable(value) or isinstance(value, (Tensor, ModuleType, dict, Versioned))
    return hasattr(value, "__dict__") and not is_other


def _kind_of(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


class _Views(NamedTuple):
    """Lists of the live tables, which loops in C can compare with the old ones."""

    hooks: list[Any]
    tables: list[Any]
    children: list[Any]
    attributes: list[Any]
    absent: list[str]  # For each of `attributes`, a name that it must not have.
    settings: list[Any]
    old_settings: list[Any]
    old_kinds: list[Any]


@stored_as("Watch")
class Watch(Versioned):
    """Watches a module, and the `inner` ones whose Python its program stands for.

    It sees a changed setting, a replaced child, and an inner module's new hook, fault, class or
    forward. It does not hold the module itself, which holds it.
    """

    _views: _Views | None = None

    def __init__(self, module: nn.Module, inner: list[nn.Module]) -> None:
        self._inner, self._kinds = inner, list(map(_kind_of, inner))
        self._own_children, *self._children = (dict(each._modules) for each in (module, *inner))
        self._own_absent, *absent = map(_inherited_by, (module, *inner))
        self._absent = [["_fault_hook", *names] for names in absent]
        held = [v for each in (module, *inner) for k, v in vars(each).items() if k[0] != "_"]
        self._holders = [*inner, *{id(v): v for v in held if _is_configuration(v)}.values()]
        self._own_settings, *self._settings = map(_settings_of, (module, *self._holders))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_views"}

    def _viewed(self) -> _Views:
        inner, kinds = self._inner, zip(self._inner, self._kinds, strict=True)
        return _Views(
            [table for each in inner for table in (each._forward_hooks, each._forward_pre_hooks)],
            [vars(each) for each in inner],
            [each._modules for each in inner],
            [vars(each) for each, names in zip(inner, self._absent, strict=True) for _ in names],
            [name for names in self._absent for name in names],
            [vars(each).items() for each in self._holders],
            [each.items() for each in self._settings],
            [type(each) if _kind_of(each) == kind else None for each, kind in kinds],
        )

    def is_quiet(self, module: nn.Module) -> bool:
        views = self._views = self._views or self._viewed()
        # DataParallel's replicas have copies of the children.
        is_replica = getattr(module, "_is_replica", False)
        forwards = filter(None, map(dict.get, views.tables, repeat("forward")))
        try:
            return (
                not any(views.hooks)
                and all(getattr(each, "_changes_nothing", False) for each in forwards)
                and (is_replica or module._modules == self._own_children)
                and views.children == self._children
                and list(map(type, self._inner)) == views.old_kinds
                and not any(map(operator.contains, views.attributes, views.absent))
                and vars(module).keys().isdisjoint(self._own_absent)
                and self._own_settings.items() <= vars(module).items()
                and all(map(operator.le, views.old_settings, views.settings))
            )
        except (RuntimeError, ValueError):  # An array has taken the place of a number.
            return False
