"""A plain simulation of the order of accumulation, and F.conv2d in float64 with an error bound."""

import warnings

import numpy as np
import torch
import torch.nn.functional as F


def _two_sum(a, b):
    """The rounded sum, and exactly what it lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _two_product(a, b):
    def halves(value):
        scaled = value * (2.0**27 + 1)
        high = scaled - (scaled - value)
        return high, value - high

    (a_high, a_low), (b_high, b_low), product = halves(a), halves(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _add_rounding_to_odd(a, b):
    """An inexact sum gets an odd last bit, so that rounding it again to fewer bits is harmless."""
    total, lost = _two_sum(a, b)
    to_nudge = np.isfinite(total) & (lost != 0) & (total.view(np.int64) & 1 == 0)
    return np.where(to_nudge, np.nextafter(total, np.copysign(np.inf, lost)), total)


def fma(a, b, c):
    """a * b + c with one rounding, for NumPy arrays of float32 or float64.

    In float64 it is Boldo and Melquiond's method, which holds unless a product is near the ends of
    the exponent's range.
    """
    with np.errstate(all="ignore"):
        if c.dtype == np.float32:
            exact_product = a.astype(np.float64) * b
            return _add_rounding_to_odd(exact_product, c.astype(np.float64)).astype(np.float32)
        product, product_lost = _two_product(a, b)
        total, total_lost = _two_sum(c, product)
        result = total + _add_rounding_to_odd(total_lost, product_lost)
        return np.where(np.isfinite(total) & (result != 0), result, total)


def _pair(value):
    return (value, value) if isinstance(value, int) else tuple(value)


def chain(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    """What conv2d must return, bit for bit. The result is on the CPU."""
    if input.dim() == 3:
        return chain(input[None], weight, bias, stride, padding, dilation, groups)[0]

    def wide(tensor):
        return tensor.detach().cpu().to(torch.promote_types(input.dtype, torch.float32)).numpy()

    outputs, channels, *filter = weight.shape
    (stride_y, stride_x), (dilation_y, dilation_x) = _pair(stride), _pair(dilation)
    reach = (filter[0] - 1) * dilation_y, (filter[1] - 1) * dilation_x
    if padding == "same":
        sides = [(extent // 2, extent - extent // 2) for extent in reach]
    else:
        sides = [(side, side) for side in _pair(0 if padding == "valid" else padding)]
    images, weights = np.pad(wide(input), [(0, 0), (0, 0), *sides]), wide(weight)
    height, width = images.shape[2] - reach[0], images.shape[3] - reach[1]
    first_channel = np.arange(outputs) // (outputs // groups) * channels

    sums = np.zeros((), images.dtype)
    for channel, y, x in np.ndindex(channels, *filter):
        shifted = images[:, :, y * dilation_y :, x * dilation_x :]
        inputs = shifted[:, first_channel + channel, :height:stride_y, :width:stride_x]
        sums = fma(inputs, weights[:, channel, y, x, None, None], sums)
    result = torch.from_numpy(sums)
    if bias is not None:
        result = result + torch.from_numpy(wide(bias))[:, None, None]
    return result.to(input.dtype)


def torch_conv2d(*arguments, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same'")
        return F.conv2d(*arguments, **options)


def assert_same_bits(actual, expected):
    """Any NaN equals any NaN, but -0 differs from +0."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    same = (actual == expected) & (actual.signbit() == expected.signbit())
    wrong = ~(same | (actual.isnan() & expected.isnan()))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.numel()} differ; the first, at {wrong.nonzero()[0].tolist()}, "
        f"is {actual[wrong][0].item()!r}, not {expected[wrong][0].item()!r}"
    )


def assert_close_to_float64(actual, input, weight, bias=None, **options):
    """Each step, and the bias, rounds once a sum no larger than that of the magnitudes."""
    tensors = [None if t is None else t.detach().cpu().double() for t in (input, weight, bias)]
    expected = torch_conv2d(*tensors, **options)
    magnitude = torch_conv2d(*(None if t is None else t.abs() for t in tensors), **options)
    summed_in, stored = torch.promote_types(input.dtype, torch.float32), torch.finfo(input.dtype)
    roundoff = (torch.finfo(summed_in).eps + torch.finfo(torch.float64).eps) / 2  # of both sides
    bound = (weight[0].numel() + 1) * roundoff * magnitude
    bound += (expected.abs() + bound).clamp(min=stored.tiny) * stored.eps / 2
    assert (actual.dtype, actual.shape) == (input.dtype, expected.shape)
    assert ((actual.detach().cpu().double() - expected).abs() <= bound).all()
