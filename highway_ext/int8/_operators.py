"""The convolution operators' derivative and fake kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from .._core import torch_private
from .._core.loader import native
from .._core.operators import call_untracked, is_tracked, operators, require_one_device
from ..conv._gradients import conv_backward_input

conv2d = operators.int8_conv2d.default
prepare = operators.int8_prepare.default
convolve = operators.int8_convolve.default
_straight_through = operators.int8_straight_through.default


def same_sides(kernel_size: Any, dilation: Any) -> list[int]:
    """Top, left, bottom and right. F.conv2d puts the odd pixel at the end."""
    totals = [(size - 1) * step for size, step in zip(kernel_size, dilation, strict=True)]
    return [total // 2 for total in totals] + [(total + 1) // 2 for total in totals]


def is_channels_last(tensor: Tensor) -> bool:
    return torch_private.suggest_memory_format(tensor) == torch.channels_last


def _may_skip_torch_ops(*tensors: Tensor | None) -> bool:
    """Converting arguments there takes longer than checking a layer's buffers does."""
    return not (torch.compiler.is_compiling() or has_torch_function(tensors))


def convolver(input: Tensor, residual: Tensor | None) -> Callable[..., Tensor]:
    """`convolve`, or a quicker way to the same operator."""
    return native._int8_convolve if _may_skip_torch_ops(input, residual) else convolve


class _StraightThrough(torch.autograd.Function):
    """The gradient of a float convolution with the rounded weights."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        return call_untracked(_straight_through, *inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        source, weight, weight_scale = inputs[:3]
        ctx.stride, padding, ctx.dilation, ctx.groups = inputs[-6:-2]
        ctx.sides = padding or same_sides(weight.shape[2:], ctx.dilation)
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
        padded = conv_backward_input(
            (batched.shape[0], channels, rows, columns),
            (weight * weight_scale[:, None, None, None]).to(grad.dtype),
            batched,
            ctx.stride,
            even,
            ctx.dilation,
            ctx.groups,
        )
        cut = padded.narrow(2, top - even[0], height).narrow(3, left - even[1], width)
        return (cut if grad.dim() == 4 else cut[0]).to(ctx.dtype), *[None] * 15


def straight_through(source: Tensor, weight: Tensor, weight_scale: Tensor, *others: Any) -> Tensor:
    """`convolve(*others)`, with a gradient for `source`, which its input was quantized from."""
    run: Any = _StraightThrough.forward
    if is_tracked(source):
        run = _StraightThrough.apply
    elif _may_skip_torch_ops(source, weight, weight_scale):
        run = native._int8_straight_through
    return run(source, weight, weight_scale, *others)


torch.library.register_autograd(
    _straight_through, _StraightThrough.backward, setup_context=_StraightThrough.setup_context
)


def fake_output(
    caller: str,
    input: Tensor,
    weight_shape: Any,
    geometry: tuple[Any, ...],
    dtype: torch.dtype,
    channels_last: bool | None = None,
) -> Tensor:
    stride, padding, dilation = geometry
    # No output can be described otherwise. The real kernel makes every other check.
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
    *others: Any,
) -> Tensor:
    tensors, out_dtype = others[4], others[7]
    meta = next((tensor for tensor in tensors if tensor is not None and tensor.is_meta), None)
    require_one_device(caller, "input", input, weight=weight, bias=bias, residual=residual)
    require_one_device(caller, "input", input, **{"a scale or zero point": meta})
    return fake_output(caller, input, weight.shape, others[:3], out_dtype or torch.int32)


@torch.library.register_fake(prepare)
def _fake_prepare(caller: str, weight: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    require_one_device(caller, "weight", weight, bias=bias)
    shape = [int(size) for size in weight.shape]
    with torch_private.without_dispatch_modes():
        size = operators.int8_prepared_bytes(caller, weight.device, shape, *others[:3])
    return weight.new_empty(size, dtype=torch.uint8)


@torch.library.register_fake(convolve)
def _fake_convolve(caller: str, input: Tensor, *others: Any) -> Tensor:
    names = "the prepared block", "residual", "gain", "float_bias"
    require_one_device(caller, "input", input, **dict(zip(names, others[:4], strict=True)))
    return fake_output(caller, input, others[4], others[5:8], *others[9:])


@torch.library.register_fake(_straight_through)
def _fake_straight_through(source: Tensor, *others: Any) -> Tensor:
    channels_last = is_channels_last(source) if others[-1] is None else others[-1]
    return _fake_convolve(*others[2:-1], channels_last)
