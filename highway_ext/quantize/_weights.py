"""Folds batch norm into a layer's weights, and rounds them to int8."""

from typing import Any

import torch
from torch import Tensor

# The largest bias, in the sums' units. A filter that is tiny beside its bias gets a coarser scale.
_MAX_BIAS = 2**24
# The most products whose sum is sure to fit int32, with a bias and its correction.
MAX_DEPTH = (2**31 - 2 * _MAX_BIAS) // (255 * 128)
_SMALLEST_SCALE = 1e-20


def folded(layer: dict[str, Any], norm: dict[str, Any] | None) -> tuple[Tensor, Tensor]:
    """The float64 weight and bias that do what a layer and its batch norm do."""
    weight = layer["weight"].double()
    bias = weight.new_zeros(len(weight)) if layer["bias"] is None else layer["bias"].double()
    if norm is None:
        return weight, bias
    gain = (norm["var"].double() + norm["eps"]).rsqrt()
    if norm["weight"] is not None:
        gain = gain * norm["weight"]
    bias = (bias - norm["mean"]) * gain
    return weight * gain.view(-1, 1, 1, 1), bias if norm["bias"] is None else bias + norm["bias"]


def rounded(
    weight: Tensor, bias: Tensor, input_scale: float, input_means: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The int8 weight, int32 bias and per-channel scale.

    Rounding a filter shifts its mean output, since inputs do not average zero. The bias takes that
    shift back (Nagel and others, 2019).
    """
    scale = torch.maximum(weight.abs().amax((1, 2, 3)) / 127, bias.abs() / input_scale / _MAX_BIAS)
    scale = scale.clamp(min=_SMALLEST_SCALE).float()
    exact = weight / scale.view(-1, 1, 1, 1)
    whole = exact.round()
    # Outliers that are clipped can take a mean past any 8-bit input, and the bias out of int32.
    means = input_means.clamp(-255 * input_scale, 255 * input_scale)
    means = means.view(-1, 1, weight.shape[1])  # [groups, 1, inputs of a group]
    excess = (whole - exact).sum((2, 3)).reshape(len(means), -1, weight.shape[1])
    corrected = bias / scale - (excess * means).sum(2).flatten()
    return whole.to(torch.int8), (corrected / input_scale).round().to(torch.int32), scale
