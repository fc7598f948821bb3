"""The convolution's operators, with their derivative and their fake kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .._core import torch_private
from .._core.loader import native
from .._core.operators import as_dtype, call_untracked, is_tracked, operators, require_one_device
from ._activations import is_curve
from ._layers import new_images

conv2d = operators.int8_conv2d.default
prepare = operators.int8_prepare.default
convolve = operators.int8_convolve.default
_straight_through = operators.int8_straight_through.default
_conv_backward_input = operators.conv_backward_input.default


class Operands(NamedTuple):
    """The arguments of `convolve`, in its order."""

    caller: str
    input: Tensor
    prepared: Tensor  # the block that `prepare` has made
    residual: Tensor | None
    gain: Tensor | None  # one float32 that multiplies the input's scale
    float_bias: Tensor | None
    weight_shape: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int] | None  # top, left, bottom and right, or None for "same"
    dilation: Sequence[int]
    groups: int
    out_dtype: torch.dtype
    channels_last: bool | None  # None lays the output out as the input is.


_NO_GRADIENTS = (None,) * len(Operands._fields)


def same_sides(kernel_size: Any, dilation: Any) -> list[int]:
    """Returns "same" as top, left, bottom and right. As in F.conv2d, an odd pixel goes last."""
    totals = [(size - 1) * step for size, step in zip(kernel_size, dilation, strict=True)]
    return [total // 2 for total in totals] + [(total + 1) // 2 for total in totals]


def is_channels_last(tensor: Tensor) -> bool:
    return torch_private.suggest_memory_format(tensor) == torch.channels_last


def _may_skip_torch_ops(*tensors: Tensor | None) -> bool:
    """Returns whether a call may bypass `torch.ops`, which is slow to convert its arguments."""
    return not (torch.compiler.is_compiling() or has_torch_function(tensors))


def convolver(input: Tensor, residual: Tensor | None) -> Callable[..., Tensor]:
    """Returns `convolve`, or a quicker way to call the same operator."""
    return native._int8_convolve if _may_skip_torch_ops(input, residual) else convolve


class _StraightThrough(torch.autograd.Function):
    """Gives an int8 convolution the input gradient of a float one with the rounded weights."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return call_untracked(_straight_through, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        source, weight, weight_scale, *rest = inputs
        operands = Operands(*rest)
        ctx.stride, ctx.dilation, ctx.groups = operands.stride, operands.dilation, operands.groups
        ctx.sides = operands.padding or same_sides(weight.shape[2:], ctx.dilation)
        ctx.shape, ctx.dtype = source.shape, source.dtype
        ctx.save_for_backward(weight, weight_scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, weight_scale = ctx.saved_tensors
        top, left, bottom, right = ctx.sides
        channels, height, width = ctx.shape[-3:]
        batched = grad if grad.dim() == 4 else grad[None]
        # Only even padding can be left to the convolution. The rest is cut off afterwards.
        even = min(top, bottom), min(left, right)
        rows, columns = height + abs(top - bottom), width + abs(left - right)
        padded = _conv_backward_input(
            (batched.shape[0], channels, rows, columns),
            (weight * weight_scale[:, None, None, None]).to(grad.dtype),
            batched,
            ctx.stride,
            even,
            ctx.dilation,
            ctx.groups,
            benchmark=None,
            deterministic=None,
            allow_tf32=None,
        )
        cut = padded.narrow(2, top - even[0], height).narrow(3, left - even[1], width)
        return (cut if grad.dim() == 4 else cut[0]).to(ctx.dtype), None, None, *_NO_GRADIENTS


def straight_through(source: Tensor, weight: Tensor, weight_scale: Tensor) -> Callable[..., Tensor]:
    """Returns a `convolve` that gives a gradient to `source`, the input before quantization."""
    run: Any = _StraightThrough.forward
    if is_tracked(source):
        run = _StraightThrough.apply
    elif _may_skip_torch_ops(source, weight, weight_scale):
        run = native._int8_straight_through
    return functools.partial(run, source, weight, weight_scale)


class Call(NamedTuple):
    """One call of an int8 layer. This is what the layer offers to a fault hook."""

    operands: Operands
    weight: Tensor  # the int8 weight that the block was prepared from
    weight_scale: Tensor
    source: Tensor | None = None  # the float input, if the layer has quantized it itself

    def run(self) -> Tensor:
        if self.source is None:
            return convolve(*self.operands)
        return straight_through(self.source, self.weight, self.weight_scale)(*self.operands)


torch.library.register_autograd(
    _straight_through, _StraightThrough.backward, setup_context=_StraightThrough.setup_context
)


def fake_output(
    caller: str,
    input: Tensor,
    weight_shape: Any,
    stride: Sequence[int],
    padding: Sequence[int] | None,
    dilation: Sequence[int],
    dtype: torch.dtype,
    channels_last: bool | None = None,
) -> Tensor:
    """Returns an empty tensor with the shape and the layout of the convolution's output."""
    # The shape cannot be computed without this check. The real kernel makes all the others.
    if input.dim() not in (3, 4) or len(weight_shape) != 4 or min(stride) < 1:
        raise ValueError(
            f"{caller}: input has shape {list(input.shape)}, weight {list(weight_shape)} and "
            f"stride is {stride}, but 3 or 4 dimensions, 4, and a positive stride are expected"
        )
    sides = padding or same_sides(weight_shape[2:], dilation)
    sizes = []
    for axis in 0, 1:
        padded = input.shape[axis - 2] + sides[axis] + sides[axis + 2]
        span = (weight_shape[2 + axis] - 1) * dilation[axis] + 1
        torch_private.check_value(
            padded >= span, lambda: f"{caller}: the kernel spans more than the padded input"
        )
        sizes.append((padded - span) // stride[axis] + 1)
    batch = input.shape[:-3]
    if channels_last and batch:
        return new_images(input, [*batch, weight_shape[0], *sizes], dtype)
    if is_channels_last(input) if channels_last is None else channels_last:
        return input.new_empty([*batch, *sizes, weight_shape[0]], dtype=dtype).movedim(-1, -3)
    return input.new_empty([*batch, weight_shape[0], *sizes], dtype=dtype)


@torch.library.register_fake(conv2d)
def _fake_conv2d(
    caller: str,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int] | None,
    dilation: Sequence[int],
    groups: int,
    tensors: Sequence[Tensor | None],
    numbers: Sequence[float],
    given: Sequence[bool],
    out_dtype: int | None,
    activation: str | None,
) -> Tensor:
    meta = next((tensor for tensor in tensors if tensor is not None and tensor.is_meta), None)
    require_one_device(caller, "input", input, weight=weight, bias=bias, residual=residual)
    require_one_device(caller, "input", input, **{"a scale or zero point": meta})
    return fake_output(
        caller, input, weight.shape, stride, padding, dilation, as_dtype(out_dtype) or torch.int32
    )


@torch.library.register_fake(prepare)
def _fake_prepare(
    caller: str,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    input_dtype: int,
    residual_dtype: int | None,
    tensors: Sequence[Tensor | None],
    numbers: Sequence[float],
    given: Sequence[bool],
    out_dtype: int,
    activation: str | None,
    residual_last: bool = False,
) -> Tensor:
    require_one_device(caller, "weight", weight, bias=bias)
    shape = [int(size) for size in weight.shape]
    curved = is_curve(activation) or bool(
        residual_last and activation and residual_dtype is not None
    )
    with torch_private.without_dispatch_modes():
        size = operators.int8_prepared_bytes(
            caller, weight.device, shape, stride, dilation, groups, curved
        )
    return weight.new_empty(size, dtype=torch.uint8)


@torch.library.register_fake(convolve)
def _fake_convolve(*arguments: Any) -> Tensor:
    call = Operands(*arguments)
    require_one_device(
        call.caller,
        "input",
        call.input,
        **{"the prepared block": call.prepared},
        residual=call.residual,
        gain=call.gain,
        float_bias=call.float_bias,
    )
    return fake_output(
        call.caller,
        call.input,
        call.weight_shape,
        call.stride,
        call.padding,
        call.dilation,
        as_dtype(call.out_dtype),
        call.channels_last,
    )


@torch.library.register_fake(_straight_through)
def _fake_straight_through(
    source: Tensor, weight: Tensor, weight_scale: Tensor, *arguments: Any
) -> Tensor:
    operands = Operands(*arguments)
    if operands.channels_last is None:
        operands = operands._replace(channels_last=is_channels_last(source))
    return _fake_convolve(*operands)
