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
    """Says why a node has to stay float."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _require_stored(*values: object) -> None:
    _require(not any(isinstance(v, fx.Node) for v in values), "its weights are computed per call")


def _conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Operation:
    _require_stored(weight, bias)
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    sizes: list[fx.Node] = []
    fx.node.map_arg(geometry, sizes.append)
    _require(not sizes, "its stride, padding, dilation or groups are computed per call")
    return Operation("conv", [input], {"weight": weight, "bias": bias, **geometry})


def _linear(input: Any, weight: Any, bias: Any = None) -> Operation:
    _require_stored(weight, bias)
    _require(weight.dim() == 2, "its weight is not a matrix")
    return Operation("linear", [input], {"weight": weight[:, :, None, None], "bias": bias})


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
    _require_stored(running_mean, running_var, weight, bias)
    _require(running_mean is not None and not training, "it uses each batch's own statistics")
    options = {"mean": running_mean, "var": running_var, "weight": weight, "bias": bias, "eps": eps}
    return Operation("batch_norm", [input], options)


def _relu(input: Any, inplace: bool = False) -> Operation:
    return Operation("relu", [input])


def _relu6(input: Any, inplace: bool = False) -> Operation:
    return Operation("relu6", [input])


def _clamp(input: Any, min: Any = None, max: Any = None) -> Operation:
    plain = isinstance(min, (int, float)) and isinstance(max, (int, float, type(None)))
    _require(plain and min == 0 and max in (None, 6), "its bounds are not those of ReLU or ReLU6")
    return _relu(input) if max is None else _relu6(input)


def _hardtanh(input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Operation:
    return _clamp(input, min_val, max_val)


def _add(input: Any, other: Any, *, alpha: Any = 1) -> Operation:
    _require(alpha == 1, "it scales its second operand")
    return Operation("add", [input, other])


def _cat(tensors: Any, dim: Any = 0, *, axis: Any = None) -> Operation:
    _require((dim if axis is None else axis) in (1, -3), "it does not join channels")
    _require(isinstance(tensors, (list, tuple)), "its list of tensors is made at run time")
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
    _require(not return_indices, "it returns indices")
    window = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return Operation("max_pool", [input], {**window, "dilation": dilation, "ceil_mode": ceil_mode})


def _avg_pool(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Operation:
    window = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    counting = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return Operation("avg_pool", [input], {**window, "ceil_mode": ceil_mode, **counting})


def _adaptive_pool(input: Any, output_size: Any) -> Operation:
    return Operation("adaptive_pool", [input], {"size": output_size})


def _mean(input: Any, dim: Any = None, keepdim: bool = False) -> Operation:
    listed = isinstance(dim, (list, tuple)) and all(isinstance(d, int) for d in dim)
    _require(listed and sorted(d % 4 for d in dim) == [2, 3], "it is not over height and width")
    return Operation("adaptive_pool", [input], {"size": 1, "keepdim": keepdim})


def _interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Operation:
    _require(mode in ("nearest", "nearest-exact"), f"its mode is {mode!r}, not nearest")
    sizes = {"size": size, "scale_factor": scale_factor, "recompute": bool(recompute_scale_factor)}
    return Operation("upsample", [input], {**sizes, "exact": mode != "nearest"})


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Operation:
    _require(mode == "constant" and value in (None, 0), "it does not pad with zeros")
    return Operation("pad", [input], {"sides": pad})


def _reshape(input: Any, *sizes: Any, **options: Any) -> Operation:
    return Operation("flatten", [input])


def _conv_module(m: nn.Conv2d, x: Any) -> Operation:
    _require(m.padding_mode == "zeros", f"its padding_mode is {m.padding_mode!r}")
    return _conv(x, m.weight, m.bias, m.stride, m.padding, m.dilation, m.groups)


def _batch_norm_module(m: Any, x: Any) -> Operation:
    return _batch_norm(x, m.running_mean, m.running_var, m.weight, m.bias, eps=m.eps)


Reader = Callable[..., Operation]

_MODULES: dict[type[nn.Module], Reader] = {
    nn.Conv2d: _conv_module,
    nn.Linear: lambda m, x: _linear(x, m.weight, m.bias),
    nn.BatchNorm2d: _batch_norm_module,
    nn.SyncBatchNorm: _batch_norm_module,
    nn.ReLU: lambda m, x: _relu(x),
    nn.Hardtanh: lambda m, x: _clamp(x, m.min_val, m.max_val),
    nn.MaxPool2d: lambda m, x: _max_pool(
        x, m.kernel_size, m.stride, m.padding, m.dilation, m.ceil_mode, m.return_indices
    ),
    nn.AvgPool2d: lambda m, x: _avg_pool(
        x, m.kernel_size, m.stride, m.padding, m.ceil_mode, m.count_include_pad, m.divisor_override
    ),
    nn.AdaptiveAvgPool2d: lambda m, x: _adaptive_pool(x, m.output_size),
    nn.Upsample: lambda m, x: _interpolate(
        x, m.size, m.scale_factor, m.mode, recompute_scale_factor=m.recompute_scale_factor
    ),
    nn.ConstantPad2d: lambda m, x: _pad(x, m.padding, value=m.value),
    nn.Flatten: lambda m, x: _reshape(x),
}

# The functions that each reader understands. A string is the name of a method of Tensor.
_SPELLINGS: dict[Reader, tuple[Any, ...]] = {
    _conv: (F.conv2d,),
    _linear: (F.linear,),
    _batch_norm: (F.batch_norm,),
    _relu: (F.relu, torch.relu, torch.relu_, "relu", "relu_"),
    _relu6: (F.relu6,),
    _hardtanh: (F.hardtanh, F.hardtanh_),
    _clamp: (torch.clamp, torch.clip, torch.clamp_min, "clamp", "clamp_", "clip", "clamp_min"),
    _add: (operator.add, in_place.add, torch.add, "add", "add_"),
    _cat: (torch.cat, torch.concat, torch.concatenate),
    _max_pool: (F.max_pool2d, torch.max_pool2d),
    _avg_pool: (F.avg_pool2d,),
    _adaptive_pool: (F.adaptive_avg_pool2d,),
    _mean: (torch.mean, "mean"),
    _interpolate: (F.interpolate,),
    _pad: (F.pad,),
    _reshape: (torch.flatten, torch.reshape, "flatten", "reshape", "view"),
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


def readers_of(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not is_query(user)]


def inputs_of(node: fx.Node) -> list[fx.Node]:
    """Returns the nodes among the arguments, in order and with any repeats."""
    inputs: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), inputs.append)
    return inputs


def function_of(node: fx.Node) -> Any:
    """Returns the node's target. Some releases of torch record F.pad as a native function."""
    return F.pad if node.target is torch_private.pad else node.target


def attribute(root: nn.Module, path: Any) -> Any:
    owner, _, name = path.rpartition(".")
    return getattr(root.get_submodule(owner), name)


def recognise(node: fx.Node, root: nn.Module) -> Operation:
    """Returns the operation that a node performs, or raises Unsupported if it has no 8-bit form.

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
        raise Unsupported("it has no 8-bit form")
    try:
        operation = read(*arguments, **options)
    except TypeError:
        raise Unsupported("it is called with options that have no 8-bit form") from None
    _require(all(isinstance(x, fx.Node) for x in operation.inputs), "an operand is a constant")
    return operation


def label_of(node: fx.Node, root: nn.Module) -> str:
    """Returns the name of the class or function that a node calls."""
    if node.op == "call_module":
        return type(attribute(root, node.target)).__name__
    return getattr(node.target, "__name__", str(node.target))
