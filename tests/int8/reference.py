"""The convolution in int64, and the requantization in float32, both in plain PyTorch on the CPU."""

import torch
import torch.nn.functional as F

from . import curves

BYTES = (torch.int8, torch.uint8)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def pair(value):
    return (value, value) if isinstance(value, int) else tuple(value)


def by_channel(value, dtype, dims):
    return torch.as_tensor(value, dtype=dtype, device="cpu").reshape(-1, *[1] * (dims - 1))


def int8_conv2d(
    input,
    weight,
    bias=None,
    stride=1,
    padding=0,
    dilation=1,
    groups=1,
    *,
    input_zero_point=0,
    weight_zero_point=0,
    dtype=torch.int32,
):
    """`padding` is a number, a pair, or (top, left, bottom, right)."""
    top, left, bottom, right = (pair(padding) * 2)[:4]
    (stride_y, stride_x), (dilation_y, dilation_x) = pair(stride), pair(dilation)
    x = F.pad(input.cpu().long() - int(input_zero_point), (left, right, top, bottom))
    w = weight.cpu().long() - by_channel(weight_zero_point, torch.int64, 4)
    rows = x.unfold(2, (w.shape[2] - 1) * dilation_y + 1, stride_y)[..., ::dilation_y]
    windows = rows.unfold(3, (w.shape[3] - 1) * dilation_x + 1, stride_x)[..., ::dilation_x]
    sums = torch.einsum(
        "ngcyxij,gocij->ngoyx", windows.unflatten(1, (groups, -1)), w.unflatten(0, (groups, -1))
    ).flatten(1, 2)
    return (sums if bias is None else sums + by_channel(bias, torch.int64, 3)).to(dtype)


def quantized_conv2d(
    *arguments,
    input_scale,
    weight_scale,
    out_dtype,
    output_scale=1,
    output_zero_point=0,
    activation=None,
    residual=None,
    residual_scale=1,
    residual_zero_point=0,
    gain=1,
    float_bias=None,
    negative_slope=0.01,
    curve_gain=1,
    residual_last=False,
    **options,
):
    input_scale, weight_scale, output_scale, residual_scale, gain = (
        by_channel(scale, torch.float32, 3)
        for scale in (input_scale, weight_scale, output_scale, residual_scale, gain)
    )
    is_curved = activation in curves.NAMES or residual_last
    unit = 1 if is_curved else output_scale  # of what the activation is applied to
    multiplier = input_scale * weight_scale / unit
    value = int8_conv2d(*arguments, **options, dtype=torch.int64).float() * (gain * multiplier)
    if float_bias is not None:
        value = value + by_channel(float_bias, torch.float32, 3)
    centered = None if residual is None else residual.cpu().float() - int(residual_zero_point)
    if residual is not None and not residual_last:
        value = value + centered * (residual_scale / unit)
    if is_curved:
        value = curves.curve(activation, value, by_channel(negative_slope, torch.float32, 3))
        to_output = by_channel(curve_gain, torch.float32, 3) / output_scale
        value, output_zero_point = curves.fma(value, to_output, int(output_zero_point)), 0
    elif activation:
        value = value.clamp(min=0)
        if activation == "relu6":
            value = value.minimum(torch.tensor(6.0) / output_scale)
    if residual_last:
        value = value + centered * (residual_scale / output_scale)
    if out_dtype in BYTES:
        limits = torch.iinfo(out_dtype)
        value = (value.round() + int(output_zero_point)).clamp(limits.min, limits.max)
    return value.to(out_dtype)


def assert_same(found, expected, case=""):
    torch.testing.assert_close(
        found.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{m}\n{case}"
    )
