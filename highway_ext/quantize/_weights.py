"""Folds gains and shifts into a layer's weights, and rounds them to int8."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The largest bias, in the sums' units. A filter that is tiny beside its bias gets a coarser scale.
_MAX_BIAS = 2**24
# The most products whose sum is sure to fit int32, with a bias and its correction.
MAX_DEPTH = (2**31 - 2 * _MAX_BIAS) // (255 * 128)
_SMALLEST_SCALE = 1e-20


class Weights(NamedTuple):
    weight: Tensor  # int8
    bias: Tensor  # int32, in the sums' units
    scale: Tensor  # float32, for each output channel

    @staticmethod
    def blank(shape: Sequence[int], device: torch.device) -> "Weights":
        weight = torch.zeros(shape, dtype=torch.int8, device=device)
        bias = weight.new_zeros(len(weight), dtype=torch.int32)
        return Weights(weight, bias, weight.new_ones((), dtype=torch.float32))


def for_each_input(values: Tensor, filters: Tensor) -> Tensor:
    """Spreads a value for each input channel over `filters`, which may be in groups."""
    grouped = values.reshape(-1, filters.shape[1])
    return grouped.repeat_interleave(len(filters) // len(grouped), 0)[:, :, None, None]


def for_each_filter(values: Any, filters: Tensor) -> Tensor:
    """Spreads a number, or a value for each output channel, over `filters`."""
    flat = torch.as_tensor(values, dtype=torch.float64).to(filters.device).flatten()
    return flat.repeat(len(filters) // len(flat))


def rounded(
    weight: Tensor,
    bias: Tensor,
    input_scale: float,
    input_means: Tensor,
    rounding: Callable[[Tensor], Tensor] = Tensor.round,
) -> Weights:
    """Returns the int8 weight, int32 bias and per-channel scale.

    Rounding a filter shifts its mean output, since inputs do not average zero. The bias takes that
    shift back (Nagel and others, 2019).
    """
    scale = torch.maximum(weight.abs().amax((1, 2, 3)) / 127, bias.abs() / input_scale / _MAX_BIAS)
    scale = scale.clamp(min=_SMALLEST_SCALE).float()
    exact = weight / scale.view(-1, 1, 1, 1)
    whole = rounding(exact)
    # Outliers that are clipped can take a mean past any 8-bit input, and the bias out of int32.
    means = input_means.clamp(-255 * input_scale, 255 * input_scale)
    means = means.view(-1, 1, weight.shape[1])  # [groups, 1, inputs of a group]
    excess = (whole - exact).sum((2, 3)).reshape(len(means), -1, weight.shape[1])
    corrected = bias / scale - (excess * means).sum(2).flatten()
    return Weights(
        whole.to(torch.int8).contiguous(), (corrected / input_scale).round().to(torch.int32), scale
    )
