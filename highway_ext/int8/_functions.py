"""int8_conv2d and quantized_conv2d."""

import numpy as np
import torch
from torch import Tensor

from .._core.arguments import Checks
from .._core.dlpack import Array, is_array
from .._core.loader import require_support
from . import _arguments, _operators
from ._arguments import BYTES, Padding, Pair, Value

_integer_check = Checks("int8_conv2d")
_quantized_check = Checks("quantized_conv2d")


def convolve(
    check: Checks,
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    residual: Array | None = None,
    input_scale: Value | None = None,
    weight_scale: Value | None = None,
    output_scale: Value | None = None,
    residual_scale: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    output_zero_point: Value | None = None,
    residual_zero_point: Value | None = None,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
    negative_slope: Value | None = None,
) -> Tensor:
    """Runs `quantized_conv2d` for `check`'s caller. Without `out_dtype`, returns the int32 sums."""
    input = check.array("input", input)
    require_support(check.caller + ": input", input)
    return _operators.conv2d(
        check.caller,
        input,
        check.array("weight", weight),
        check.optional_array("bias", bias),
        check.optional_array("residual", residual),
        _arguments.pair(check, "stride", stride),
        _arguments.sides(check, padding),
        _arguments.pair(check, "dilation", dilation),
        check.integer("groups", groups),
        *_arguments.values(
            check,
            input_scale,
            weight_scale,
            output_scale,
            residual_scale,
            input_zero_point,
            weight_zero_point,
            output_zero_point,
            residual_zero_point,
            negative_slope,
        ),
        out_dtype,
        activation,
    )


def int8_conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    input_zero_point: Value = 0,
    weight_zero_point: Value = 0,
) -> Tensor:
    """Convolves 8-bit integers exactly, in int32, as ONNX's ConvInteger does.

    The zero points are subtracted first. Any DLPack array can stand for a tensor.

    Args:
        input: [batch, channels, height, width] or [channels, height, width]; int8 or uint8. The
            result is channels-last if it is.
        weight: [out_channels, channels / groups, kernel height, kernel width]; int8 or uint8.
        bias: [out_channels], int32.
        stride: the filter's step: a number, or (height, width).
        padding: a number, a pair, `(top, left, bottom, right)`, `"same"` or `"valid"`. It holds the
            input's zero point, so it adds nothing.
        dilation: the distance between the filter's taps: a number, or (height, width).
        groups: the number of groups that the channels are split into.
        input_zero_point: a number, or a tensor of one element.
        weight_zero_point: likewise, or one for each output channel.

    Returns:
        The int32 sums, [batch, out_channels, output height, output width], or without the batch.

    Example:
        >>> image = torch.tensor([[[255, 255, 0]]], dtype=torch.uint8)
        >>> int8_conv2d(image, torch.tensor([[[[-128, -128]]]], dtype=torch.int8))
        tensor([[[-65280, -32640]]], dtype=torch.int32)
    """
    return convolve(
        _integer_check,
        input,
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
        input_zero_point=input_zero_point,
        weight_zero_point=weight_zero_point,
    )


def _default_dtype(input: Tensor, output_scale: object, zero_point: object) -> torch.dtype:
    if output_scale is None:
        return torch.float32
    if type(zero_point) is not int and (isinstance(zero_point, np.integer) or is_array(zero_point)):
        zero_point = _arguments.value_tensor(_quantized_check, "output_zero_point", zero_point)
    if isinstance(zero_point, Tensor) and zero_point.dtype in BYTES:
        return zero_point.dtype
    return input.dtype


def quantized_conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    input_scale: Value,
    weight_scale: Value,
    output_scale: Value | None = None,
    input_zero_point: Value = 0,
    weight_zero_point: Value = 0,
    output_zero_point: Value = 0,
    out_dtype: torch.dtype | None = None,
    activation: str | None = None,
    negative_slope: Value | None = None,
    residual: Array | None = None,
    residual_scale: Value | None = None,
    residual_zero_point: Value = 0,
) -> Tensor:
    """`int8_conv2d`, then a residual, an activation and requantization: ONNX's QLinearConv.

    An 8-bit value stands for `(value - zero_point) * scale`. The result has no gradient.

    Args:
        input: [batch, channels, height, width] or [channels, height, width]; int8 or uint8.
        weight: [out_channels, channels / groups, kernel height, kernel width]; int8 or uint8.
        bias: [out_channels], int32, in units of `input_scale * weight_scale`.
        stride: as in `int8_conv2d`.
        padding: as in `int8_conv2d`.
        dilation: as in `int8_conv2d`.
        groups: as in `int8_conv2d`.
        input_scale: a number, or a tensor of one element, as every scale and zero point may be.
        weight_scale: one scale, or one for each output channel.
        output_scale: the scale of an 8-bit output. A float output has none.
        input_zero_point: the input value that stands for 0.
        weight_zero_point: one zero point, or one for each output channel.
        output_zero_point: the zero point of an 8-bit output.
        out_dtype: int8, uint8, float16, bfloat16 or float32. By default it is float32 without
            `output_scale`. With it, it is the dtype of `output_zero_point` if that has 8 bits, and
            otherwise the input's.
        activation: `"relu"`, `"relu6"`, `"leaky_relu"`, `"prelu"`, `"hardsigmoid"`, `"hardswish"`,
            `"sigmoid"`, `"tanh"`, `"silu"`, `"mish"`, `"gelu"`, `"gelu_tanh"` or None.
        negative_slope: one slope, or one for each output channel. `"prelu"` needs it, and
            `"leaky_relu"` has 0.01 without it.
        residual: shaped like the output, and added before the activation. An 8-bit one needs
            `residual_scale`; it may also be float16, bfloat16 or float32.
        residual_scale: the scale of an 8-bit residual.
        residual_zero_point: the zero point of an 8-bit residual.

    Returns:
        [batch, out_channels, output height, output width] in `out_dtype`, or without the batch.

    Example:
        >>> image = torch.tensor([[[1, 3, 5, 7]]], dtype=torch.int8)
        >>> one = torch.ones(1, 1, 1, 1, dtype=torch.int8)
        >>> quantized_conv2d(image, one, input_scale=1, weight_scale=1, output_scale=2)
        tensor([[[0, 2, 2, 4]]], dtype=torch.int8)
    """
    check = _quantized_check
    input = check.array("input", input)
    if out_dtype is None:
        out_dtype = _default_dtype(input, output_scale, output_zero_point)
    return convolve(
        check,
        input,
        weight,
        bias,
        stride,
        padding,
        dilation,
        groups,
        residual=residual,
        input_scale=input_scale,
        weight_scale=weight_scale,
        output_scale=output_scale,
        residual_scale=residual_scale,
        input_zero_point=input_zero_point,
        weight_zero_point=weight_zero_point,
        output_zero_point=output_zero_point,
        residual_zero_point=residual_zero_point,
        out_dtype=check.dtype("out_dtype", out_dtype),
        activation=_arguments.activation(check, activation),
        negative_slope=negative_slope,
    )
