"""Templates: nested values in which a `Ref` stands for each tensor, and for each computed size.

A template builds a value when it is an argument. It takes one apart when it is a result.
"""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

PRIMITIVES = (type(None), bool, int, float, str)
TORCH_CONSTANTS = (torch.dtype, torch.memory_format, torch.layout)


class Opaque(Exception):
    """Says which value a graph cannot hold."""


@dataclasses.dataclass(frozen=True)
class Ref:
    number: int


@dataclasses.dataclass
class Instance:
    """A container other than a tuple, a list or a dict. `items` is a tuple or a dict."""

    path: str  # of its class
    items: Any


def _is_container(kind: Any) -> bool:
    if kind in (torch.Size, OrderedDict):
        return True
    if not isinstance(kind, type):
        return False
    is_output_class = issubclass(kind, OrderedDict) and dataclasses.is_dataclass(kind)
    return is_output_class or (issubclass(kind, tuple) and hasattr(kind, "_fields"))


def class_at(path: str) -> Any:
    """Returns a container's class. The path may come from a file, so nothing is imported."""
    module, _, name = path.partition(":")
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if not _is_container(found):
        raise Opaque(f"{path} is not a container that has been imported")
    return found


def instance_of(kind: Any, items: Any) -> Any:
    if kind in (torch.Size, OrderedDict):
        return kind(items)
    return kind(**items) if isinstance(items, dict) else kind(*items)


def template_of(value: Any, ref_of: Callable[[Any], Ref | None]) -> Any:
    """`ref_of` gives the Ref of a value that has one, and None for any other."""
    kind = type(value)
    if (ref := ref_of(value)) is not None:
        return ref
    if kind in (*PRIMITIVES, *TORCH_CONSTANTS, torch.device) or value is Ellipsis:
        return value
    if isinstance(value, (np.integer, np.floating, np.bool_)):
        return value.item()
    if kind in (tuple, list):
        return kind(template_of(item, ref_of) for item in value)
    if kind is slice:
        return slice(*template_of((value.start, value.stop, value.step), ref_of))
    if kind is dict and all(type(key) in (str, int) for key in value):
        return {key: template_of(item, ref_of) for key, item in value.items()}
    path = f"{kind.__module__}:{kind.__qualname__}"
    if not _is_container(kind) or class_at(path) is not kind:
        raise Opaque(f"it handles a {kind.__name__}")
    items = tuple(value) if isinstance(value, tuple) else dict(value.items())
    if dataclasses.is_dataclass(kind) and not set(items) <= set(kind.__dataclass_fields__):
        raise Opaque(f"it adds an entry to a {kind.__name__}")
    return Instance(path, template_of(items, ref_of))


def mapped(template: Any, convert: Callable[[Ref], Any], *, build: bool = False) -> Any:
    """Replaces each Ref. With `build`, each Instance becomes an object of its class."""
    kind = type(template)
    if kind in (tuple, list):
        return kind([mapped(item, convert, build=build) for item in template])
    if kind is dict:
        return {key: mapped(item, convert, build=build) for key, item in template.items()}
    if kind is slice:
        return slice(*mapped((template.start, template.stop, template.step), convert))
    if kind is Instance:
        items = mapped(template.items, convert, build=build)
        return (
            instance_of(class_at(template.path), items) if build else Instance(template.path, items)
        )
    return convert(template) if kind is Ref else template


def refs_in(template: Any) -> list[int]:
    found: list[int] = []
    mapped(template, lambda ref: found.append(ref.number))
    return found


def to_plain(template: Any) -> Any:
    """Returns a form that JSON can hold. Checkpoints hold it, so it must not change."""
    kind = type(template)
    if kind in PRIMITIVES:
        return template
    if kind is tuple:
        return [to_plain(item) for item in template]
    if kind is Ref:
        return {"ref": template.number}
    if kind is list:
        return {"list": to_plain(tuple(template))}
    if kind is dict:
        return {"dict": to_plain(tuple(template.items()))}
    if kind is slice:
        return {"slice": to_plain((template.start, template.stop, template.step))}
    if kind is Instance:
        return {"instance": to_plain((template.path, template.items))}
    if kind is torch.device:
        return {"device": str(template)}
    return {"ellipsis": 0} if template is Ellipsis else {"torch": str(template).split(".")[1]}


def _torch_constant(name: str) -> Any:
    if type(constant := vars(torch)[name]) not in TORCH_CONSTANTS:
        raise TypeError(name)
    return constant


_FROM_PLAIN: dict[str, Callable[[Any], Any]] = {
    "ref": lambda number: Ref(int(number)),
    "list": list,
    "dict": dict,
    "slice": lambda parts: slice(*parts),
    "instance": lambda parts: Instance(*parts),
    "device": torch.device,
    "ellipsis": lambda _: Ellipsis,
    "torch": _torch_constant,
}


def from_plain(plain: Any) -> Any:
    if isinstance(plain, list):
        return tuple(from_plain(item) for item in plain)
    if not isinstance(plain, dict):
        return plain
    ((kind, content),) = plain.items()
    return _FROM_PLAIN[kind](from_plain(content))
