"""Describes a graph as plain data, which JSON can hold, and compares it with a stored one.

A description says what the model calls, and with which arguments. It does not depend on which
layers `operations` recognises. Checkpoints hold descriptions, so their form must not change.

| value | its plain form |
| --- | --- |
| None, a bool, a number, a string | itself |
| a tuple | `[...]` |
| a list | `{"list": [...]}` |
| a node | `{"node": its position}` |
| a tensor | `{"shape": [...]}` |
| a NumPy number | `{"type": its class, "value": the number}` |
| a slice, a dict | `{"type": its class, "parts": [...]}` |
| anything else | `{"type": its class}` |
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, fx, nn

from . import in_place
from .operations import attribute, function_of

Description = dict[str, Any]  # of one node

# A name from one of these packages is prefixed with it. A user's code may move, so it has none.
_PACKAGES = {
    "torch": "torch",
    "_operator": "operator",
    "torchvision": "torchvision",
    "timm": "timm",
}
# These settings and arguments make no difference to the values that a model gives in eval mode.
_IGNORED = frozenset(["inplace", "device"])
_IGNORED_SETTINGS = _IGNORED | {"training", "momentum", "dropout", "p"}
# In eval mode these compute what BatchNorm2d does, so any of them may stand for another.
_BATCH_NORMS = "SyncBatchNorm", "FrozenBatchNorm2d"


def to_plain(value: Any, numbers: Mapping[fx.Node, int]) -> Any:
    """Returns the plain form of a value. `numbers` gives each node's position."""
    if value is None or isinstance(value, (int, float, str)):
        return value.item() if isinstance(value, np.generic) else value
    if isinstance(value, fx.Node):
        return {"node": numbers[value]}
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        return {"shape": list(value.shape)}
    if isinstance(value, (tuple, list)):
        items = [to_plain(item, numbers) for item in value]
        return items if isinstance(value, tuple) else {"list": items}
    plain: dict[str, Any] = {"type": type(value).__name__}
    if isinstance(value, (np.integer, np.floating, np.bool_)):
        plain["value"] = value.item()
    elif isinstance(value, slice):
        plain["parts"] = to_plain((value.start, value.stop, value.step), numbers)
    elif isinstance(value, dict):
        plain["parts"] = to_plain(tuple(value.items()), numbers)
    return plain


def from_plain(plain: Any, node_at: Callable[[int], Any]) -> Any:
    """Undoes `to_plain` for numbers, strings, nodes and sequences of them."""
    if isinstance(plain, list):
        return tuple(from_plain(item, node_at) for item in plain)
    if not isinstance(plain, dict):
        return plain
    if "list" in plain:
        return list(from_plain(plain["list"], node_at))
    return node_at(plain["node"]) if "node" in plain else from_plain(plain["value"], node_at)


def _name_of(named: Any) -> str:
    """Returns the name of a class or a function, without the private module that defines it."""
    name = getattr(named, "__name__", type(named).__name__)
    if named in (in_place.add, in_place.sub, in_place.mul, in_place.div):
        return f"operator.i{name}"
    module = getattr(named, "__module__", None) or ""
    if module.startswith("torch._ops"):
        return f"torch.ops.{name}"
    package = _PACKAGES.get(module.partition(".")[0])
    return f"{package}.{name}" if package else name


def describe_class(module: nn.Module) -> Description:
    """Names the module's own class, and the most basic public class that has the same forward."""
    computing: type = type(module)
    for base in type(module).__mro__:
        if issubclass(base, nn.Module) and not base.__name__.startswith("_"):
            computing = base
        if "forward" in vars(base) or "_conv_forward" in vars(base):
            break
    return {"class": type(module).__name__, "computes": _name_of(computing)}


def _settings_of(layer: nn.Module) -> dict[str, Any]:
    names = [*vars(layer), *layer._parameters, *layer._buffers]
    names += layer._modules.get("parametrizations") or ()  # type: ignore[arg-type]
    kept = (name for name in names if name not in _IGNORED_SETTINGS and not name.startswith("_"))
    return {name: to_plain(getattr(layer, name), {}) for name in kept}


def describe(
    nodes: Sequence[fx.Node], root: nn.Module, is_leaf: Callable[[nn.Module], bool]
) -> list[Description]:
    """Describes each node. A leaf's description has its settings and the shapes of its tensors."""
    numbers = {node: number for number, node in enumerate(nodes)}
    descriptions = []
    for node in nodes:
        description: Description = {
            "op": node.op,
            "target": node.target if isinstance(node.target, str) else _name_of(node.target),
            "args": to_plain(tuple(node.args), numbers),
            "kwargs": {name: to_plain(value, numbers) for name, value in node.kwargs.items()},
        }
        if node.op == "get_attr":
            description["value"] = to_plain(attribute(root, node.target), numbers)
        elif node.op == "call_module":
            module = attribute(root, node.target)
            description |= describe_class(module)
            if is_leaf(module):
                description["settings"] = _settings_of(module)
        descriptions.append(description)
    return descriptions


class Difference(NamedTuple):
    """The first node that differs, as a line of text from each side."""

    found: str
    stored: str


def first_difference(
    nodes: Sequence[fx.Node], found: Sequence[Description], stored: Sequence[Description]
) -> Difference | None:
    """Compares `found`, which describes `nodes`, with a stored description."""
    for node, ours, theirs in zip_longest(nodes, found, stored):
        if ours is None or theirs is None:
            return Difference(*(_text(each) if each else "nothing" for each in (ours, theirs)))
        if node.op == theirs["op"] == "call_function":
            ours, theirs = (_by_name(function_of(node), each) for each in (ours, theirs))
        elif node.op == theirs["op"] == "call_module" and _callee(ours) == _callee(theirs):
            ours, theirs = _with_shared_settings(ours, theirs), _with_shared_settings(theirs, ours)
        if _text(ours) != _text(theirs):
            return Difference(_text(ours), _text(theirs))
    return None


def _by_name(function: Any, call: Description) -> Description:
    """Names the arguments and drops the defaults, which releases of torch record differently."""
    with suppress(TypeError, ValueError):  # A native function has no signature.
        signature = inspect.signature(function)
        named: dict[str, Any] = {}
        for name, value in signature.bind(*call["args"], **call["kwargs"]).arguments.items():
            parameter = signature.parameters[name]
            if parameter.kind is parameter.VAR_KEYWORD:
                named |= value
            elif _show(value) != _show(to_plain(parameter.default, {})):
                named[name] = value
        return call | {"args": [], "kwargs": named}
    return call


def _with_shared_settings(layer: Description, other: Description) -> Description:
    """Keeps the settings that both have, since a later release of a library may add some."""
    settings = layer.get("settings", {})
    shared = sorted(settings.keys() & other.get("settings", {}).keys())
    return layer | {"settings": {name: settings[name] for name in shared}}


def _callee(node: Description) -> str:
    name: str = (node.get("computes") or node["target"]).rpartition(".")[2]
    return "BatchNorm2d" if name in _BATCH_NORMS else name


def _text(node: Description) -> str:
    if node["op"] == "placeholder":
        return "an input"
    if node["op"] == "get_attr":
        return f"{node['target']}: {_show(node['value'])}"
    named = node["kwargs"] | node.get("settings", {})
    arguments = [f"{name}={_show(value)}" for name, value in named.items() if name not in _IGNORED]
    path = f"{node['target']}: " if node["op"] == "call_module" else ""
    return f"{path}{_callee(node)}({', '.join([*map(_show, node['args']), *arguments])})"


def _show(plain: Any) -> str:
    if isinstance(plain, (list, tuple)):
        return f"({', '.join(map(_show, plain))})"
    if isinstance(plain, float) and plain.is_integer():
        return str(int(plain))
    if not isinstance(plain, dict):
        return str(plain)
    if "node" in plain:
        return f"%{plain['node']}"
    if "shape" in plain:
        return "x".join(map(str, plain["shape"])) or "a scalar"
    return _show(next(plain[key] for key in ("list", "value", "parts", "type") if key in plain))
