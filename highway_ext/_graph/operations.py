"""Recognises layers in a graph, whether they are spelled as modules, functions or methods."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from .._core import torch_private
from . import in_place


@dataclass
class Operation:
    """A recognised layer: its kind, the tensors that it reads, and its other arguments.

    A node among the `options` is a size that is computed at run time.
    """

    kind: str
    inputs: list[Any]
    options: dict[str, Any] = field(default_factory=dict)


class Unsupported(Exception):
    """The node is not a layer that is recognised."""


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _plain(input: Any, *others: Any, **options: Any) -> Operation:
    """Reads a layer of which it matters only that it is one of torch's common ones."""
    return Operation("plain", [input])


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = None,
    eps: float = 1e-5,
) -> Operation:
    _require(not any(isinstance(x, fx.Node) for x in (running_mean, running_var, weight, bias)))
    _require(running_mean is not None and not training)
    return Operation("batch_norm", [input])


def _cat(tensors: Any, dim: Any = 0, *, axis: Any = None) -> Operation:
    _require((dim if axis is None else axis) in (1, -3))
    _require(isinstance(tensors, (list, tuple)))
    return Operation("cat", list(tensors))


def _max_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operation:
    _require(not return_indices)
    window = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return Operation("max_pool", [input], {**window, "dilation": dilation, "ceil_mode": ceil_mode})


def _batch_norm_module(m: Any, x: Any) -> Operation:
    return _batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias, eps=m.eps)


Reader = Callable[..., Operation]

_PLAIN_MODULES = (
    *(nn.Conv2d, nn.Linear, nn.ReLU, nn.Hardtanh, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.Upsample, nn.ConstantPad2d, nn.Flatten),
)
_MODULES: dict[type[nn.Module], Reader] = {
    **dict.fromkeys(_PLAIN_MODULES, lambda m, x: _plain(x)),
    nn.BatchNorm2d: _batch_norm_module,
    nn.SyncBatchNorm: _batch_norm_module,
    nn.MaxPool2d: lambda m, x: _max_pool(
        x, m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode, m.return_indices
    ),
}

# The functions that each reader understands. A string is the name of a method of Tensor.
_SPELLINGS: dict[Reader, tuple[Any, ...]] = {
    _batch_norm: (F.batch_norm,),
    _cat: (torch.cat, torch.concat, torch.concatenate),
    _max_pool: (F.max_pool2d, torch.max_pool2d),
    _plain: (
        *(F.conv2d, F.linear, F.relu, torch.relu, torch.relu_, "relu", "relu_", F.relu6),
        *(F.hardtanh, F.hardtanh_, torch.clamp, torch.clip, "clamp", "clamp_", "clip"),
        *(operator.add, in_place.add, torch.add, "add", "add_", torch.mean, "mean"),
        *(F.avg_pool2d, F.adaptive_avg_pool2d, F.interpolate, F.pad),
        *(torch.flatten, torch.reshape, "flatten", "reshape", "view"),
    ),
}
_CALLS = {spelling: read for read, spellings in _SPELLINGS.items() for spelling in spellings}


def _reader_of(module: nn.Module) -> Reader | None:
    """Returns the reader for a module. A subclass has its base's, unless it overrides forward."""
    own = type(module)
    if own.__name__ == "FrozenBatchNorm2d" and own.__module__.startswith(("torchvision.", "timm.")):
        return _batch_norm_module
    for base, read in _MODULES.items():
        methods = "forward", "_conv_forward"
        if isinstance(module, base) and all(
            getattr(own, name, None) is getattr(base, name, None) for name in methods
        ):
            return read
    return None


def is_known_layer(module: nn.Module) -> bool:
    return _reader_of(module) is not None


def is_query(node: fx.Node) -> bool:
    """Whether the node asks about a tensor without reading its values."""
    if node.op == "call_method":
        return node.target in ("size", "dim", "numel")
    return node.target is getattr and node.args[1] in ("shape", "ndim", "device", "dtype")


def function_of(node: fx.Node) -> Any:
    """Returns the node's target. Some releases of torch record F.pad as a native function."""
    return F.pad if node.target is torch_private.pad else node.target


def attribute(root: nn.Module, path: Any) -> Any:
    owner, _, name = path.rpartition(".")
    return getattr(root.get_submodule(owner), name)


def recognise(node: fx.Node, root: nn.Module) -> Operation:
    """Returns the operation that a node performs, or raises Unsupported.

    In the result, a parameter or a buffer stands in place of the node that fetches it.
    """
    arguments, options = fx.node.map_arg(
        (node.args, node.kwargs), lambda n: attribute(root, n.target) if n.op == "get_attr" else n
    )
    if node.op == "call_module":
        module = attribute(root, node.target)
        read, arguments = _reader_of(module), (module, *arguments, *options.values())
        options = {}
    else:
        read = _CALLS.get(function_of(node)) if node.op.startswith("call") else None
    if read is None:
        raise Unsupported
    try:
        operation = read(*arguments, **options)
    except TypeError:
        raise Unsupported from None
    _require(all(isinstance(x, fx.Node) for x in operation.inputs))
    return operation


def label_of(node: fx.Node, root: nn.Module) -> str:
    """Returns the name of the class or function that a node calls."""
    if node.op == "call_module":
        return type(attribute(root, node.target)).__name__
    return getattr(node.target, "__name__", str(node.target))
