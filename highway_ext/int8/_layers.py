"""The layers between int8 convolutions, and their fake kernels. csrc/int8/layers/ops.h has more.

Tensors are [batch, channels, height, width] in any layout, and results are channels-last. The
pixels of an 8-bit result are padded to whole vectors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.loader import native
from .._core.operators import as_dtype, call_untracked, operators, require_one_device
from .._core.stored import stored_as
from ._activations import NAMES
from ._arguments import BYTES, FLOATS

_quantize = operators.int8_quantize.default
_quantize_finding_nan = operators.int8_quantize_finding_nan.default
_restore_nan = operators.int8_restore_nan.default
_layer_norm = operators.int8_layer_norm.default
_dequantize = operators.int8_dequantize.default
_requantize = operators.int8_requantize.default
_cat = operators.int8_cat.default
_max_pool = operators.int8_max_pool2d.default
_avg_pool = operators.int8_avg_pool2d.default
_adaptive_avg_pool = operators.int8_adaptive_avg_pool2d.default
_upsample = operators.int8_upsample_nearest2d.default
_bilinear = operators.int8_upsample_bilinear2d.default
_rearrange = operators.int8_rearrange.default

Pair = Sequence[int]


@stored_as("Encoding")
class Encoding(NamedTuple):
    """A value of `dtype` stands for (value - zero_point) * scale."""

    scale: float
    zero_point: int
    dtype: torch.dtype


def quantize(x: Tensor, scale: float | Tensor, zero_point: int, dtype: torch.dtype) -> Tensor:
    """ONNX's QuantizeLinear. A tensor `scale` is one float32 on the device of `x`."""
    if isinstance(scale, Tensor):
        return call_untracked(_quantize, x, 1.0, scale, zero_point, dtype)
    return call_untracked(_quantize, x, scale, None, zero_point, dtype)


def quantize_finding_nan(
    x: Tensor, scale: float | Tensor, zero_point: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The same, and a bool for each image that says whether it holds NaN."""
    scales = (1.0, scale) if isinstance(scale, Tensor) else (scale, None)
    return call_untracked(_quantize_finding_nan, x, *scales, zero_point, dtype)


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, output: Encoding
) -> Tensor:
    """Normalises each pixel of a float tensor over its channels, which are a multiple of 8."""
    return call_untracked(_layer_norm, x, weight, bias, eps, *output)


def dequantize(
    x: Tensor, scale: float, zero_point: int, dtype: torch.dtype, channels_last: bool = True
) -> Tensor:
    """ONNX's DequantizeLinear. The result is contiguous unless `channels_last`."""
    return call_untracked(_dequantize, x, scale, zero_point, dtype, channels_last)


def requantize(
    tensors: Sequence[Tensor],
    encodings: Sequence[Encoding],
    output: Encoding,
    activation: str | None = None,
    **options: Any,
) -> Tensor:
    """Applies the activation to one tensor, or to the sum of two, and rounds once.

    The options are a float `gate` that multiplies the first tensor, and a `negative_slope`.
    """
    first, last = encodings[0], encodings[-1]
    has_residual = len(tensors) > 1
    return call_untracked(
        _requantize,
        tensors[0],
        first.scale,
        first.zero_point,
        tensors[1] if has_residual else None,
        last.scale if has_residual else 1.0,
        last.zero_point if has_residual else 0,
        NAMES.index(activation),
        *output,
        **options,
    )


def cat(
    tensors: Sequence[Tensor],
    encodings: Sequence[Encoding],
    output: Encoding,
    activation: str | None = None,
    **options: Any,
) -> Tensor:
    """Joins tensors along their channels, and rounds once.

    The options are a batch norm's tensors and `eps`, a `negative_slope`, and a shuffle's `groups`.
    """
    if activation:
        options["activation"] = NAMES.index(activation)
    scales, zero_points = [e.scale for e in encodings], [e.zero_point for e in encodings]
    return call_untracked(_cat, list(tensors), scales, zero_points, *output, **options)


def max_pool2d(
    x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool
) -> Tensor:
    return call_untracked(_max_pool, x, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool2d(
    x: Tensor,
    encoding: Encoding,
    output: Encoding,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    return call_untracked(
        _avg_pool,
        x,
        encoding.scale,
        encoding.zero_point,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        *output,
    )


def adaptive_avg_pool2d(x: Tensor, encoding: Encoding, output: Encoding, size: Pair) -> Tensor:
    return call_untracked(_adaptive_avg_pool, x, encoding.scale, encoding.zero_point, size, *output)


def upsample_nearest2d(
    x: Tensor, size: Pair, scale_factor: Sequence[float] | None = None, exact: bool = False
) -> Tensor:
    """Resizes `x`. As in PyTorch, a given `scale_factor` picks the pixels in place of `size`."""
    return call_untracked(_upsample, x, size, scale_factor, exact)


def upsample_bilinear2d(
    x: Tensor, size: Pair, scale_factor: Sequence[float] | None, align_corners: bool
) -> Tensor:
    return call_untracked(_bilinear, x, size, scale_factor, align_corners)


def rearrange(x: Tensor, phases: Pair, sides: Sequence[int], fill: int) -> Tensor:
    """Spreads each pixel's channels over a block of `phases` pixels, and then pads or crops."""
    return call_untracked(_rearrange, x, phases, sides, fill)


def holds_nan(x: Tensor) -> Tensor:
    """Returns a bool for each image."""
    if 0 in x.shape[1:]:
        return x.new_zeros(x.shape[0], dtype=torch.bool)
    return x.detach().amax(list(range(1, x.dim()))).isnan()


def with_nan(x: Tensor, rows: Tensor) -> Tensor:
    """Fills the `rows` of `x`, a bool for each or one for all, with NaN. It may change `x`."""
    mask = rows.reshape([*rows.shape] + [1] * (x.dim() - rows.dim()))
    if x.requires_grad or torch.compiler.is_compiling() or 0 in x.stride():
        return torch.where(mask, torch.nan, x)
    is_dense = x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)
    if not (rows.dim() and is_dense and x.dtype in FLOATS and native._int8_is_plain(x)):
        return x.masked_fill_(mask, torch.nan)
    call_untracked(_restore_nan, x, rows)
    return x


def new_images(beside: Tensor, shape: Sequence[int], dtype: torch.dtype | int) -> Tensor:
    """Does what `new_channels_last` in csrc/int8/outputs.h does."""
    batch, channels, height, width = shape
    pitch = channels
    if as_dtype(dtype) in BYTES and channels > 2:
        pitch = 4 if channels <= 4 else (channels + 15) // 16 * 16
    whole = beside.new_empty([batch, height, width, pitch], dtype=as_dtype(dtype))
    return whole.permute(0, 3, 1, 2)[:, :channels]


def _pooled_shape(
    x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool
) -> list[int]:
    shape = list(x.shape[:2])
    for inputs, size, step, pad, gap in zip(
        x.shape[2:], kernel_size, stride, padding, dilation, strict=True
    ):
        last_start: Any = inputs + 2 * pad - (size - 1) * gap - 1
        if ceil_mode:
            last_start = torch.sym_min(last_start + step - 1, inputs + pad - 1)
        shape.append(last_start // step + 1)
    return shape


@torch.library.register_fake(_quantize)
def _fake_quantize(
    x: Tensor, scale: float, scales: Tensor | None, zero_point: int, dtype: int
) -> Tensor:
    require_one_device("quantize", "x", x, scale=scales)
    return new_images(x, x.shape, dtype)


@torch.library.register_fake(_quantize_finding_nan)
def _fake_quantize_finding_nan(x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _fake_quantize(x, *others), x.new_empty(x.shape[:1], dtype=torch.bool)


@torch.library.register_fake(_restore_nan)
def _fake_restore_nan(x: Tensor, found: Tensor) -> None:
    require_one_device("restore_nan", "x", x, found=found)


@torch.library.register_fake(_layer_norm)
def _fake_layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    output_scale: float,
    output_zero_point: int,
    dtype: int,
) -> Tensor:
    require_one_device("layer_norm", "x", x, weight=weight, bias=bias)
    return new_images(x, x.shape, dtype)


@torch.library.register_fake(_dequantize)
def _fake_dequantize(
    x: Tensor, scale: float, zero_point: int, dtype: int, channels_last: bool
) -> Tensor:
    return (
        new_images(x, x.shape, dtype)
        if channels_last
        else x.new_empty(x.shape, dtype=as_dtype(dtype))
    )


@torch.library.register_fake(_requantize)
def _fake_requantize(
    x: Tensor,
    scale: float,
    zero_point: int,
    residual: Tensor | None,
    residual_scale: float,
    residual_zero_point: int,
    activation: int,
    output_scale: float,
    output_zero_point: int,
    dtype: int,
    gate: Tensor | None = None,
    negative_slope: float = 0,
) -> Tensor:
    require_one_device("requantize", "x", x, residual=residual, gate=gate)
    return new_images(x, x.shape, dtype)


@torch.library.register_fake(_cat)
def _fake_cat(
    tensors: list[Tensor],
    scales: list[float],
    zero_points: list[int],
    output_scale: float,
    output_zero_point: int,
    dtype: int,
    groups: int = 1,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *unused: Any,
    **more: Any,
) -> Tensor:
    first = tensors[0]
    named = {f"tensors[{i}]": tensor for i, tensor in enumerate(tensors)}
    require_one_device(
        "cat",
        "tensors[0]",
        first,
        **named,
        running_mean=running_mean,
        running_var=running_var,
        weight=weight,
        bias=bias,
    )
    channels = sum(tensor.shape[1] for tensor in tensors)
    return new_images(first, [first.shape[0], channels, *first.shape[2:]], dtype)


@torch.library.register_fake(_max_pool)
def _fake_max_pool(
    x: Tensor, kernel_size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil_mode: bool
) -> Tensor:
    return new_images(
        x, _pooled_shape(x, kernel_size, stride, padding, dilation, ceil_mode), x.dtype
    )


@torch.library.register_fake(_avg_pool)
def _fake_avg_pool(
    x: Tensor,
    scale: float,
    zero_point: int,
    kernel_size: Pair,
    stride: Pair,
    padding: Pair,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
    output_scale: float,
    output_zero_point: int,
    dtype: int,
) -> Tensor:
    return new_images(x, _pooled_shape(x, kernel_size, stride, padding, (1, 1), ceil_mode), dtype)


@torch.library.register_fake(_adaptive_avg_pool)
def _fake_adaptive_avg_pool(
    x: Tensor,
    scale: float,
    zero_point: int,
    size: Pair,
    output_scale: float,
    output_zero_point: int,
    dtype: int,
) -> Tensor:
    return new_images(x, [*x.shape[:2], *size], dtype)


@torch.library.register_fake(_upsample)
@torch.library.register_fake(_bilinear)
def _fake_upsample(
    x: Tensor, size: Pair, scale_factor: Sequence[float] | None, flag: bool
) -> Tensor:
    return new_images(x, [*x.shape[:2], *size], x.dtype)


@torch.library.register_fake(_rearrange)
def _fake_rearrange(x: Tensor, phases: Pair, sides: Sequence[int], fill: int) -> Tensor:
    size = [x.shape[2 + i] * phases[i] + sides[i] + sides[i + 2] for i in (0, 1)]
    return new_images(x, [x.shape[0], x.shape[1] // (phases[0] * phases[1]), *size], x.dtype)
