"""Folds batch norm into a layer's weights, and rounds them to int8."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._calibration import Statistics
from ._plan import WEIGHTED, RegionPlan
from ._regions import Region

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


def weights_of(
    region: Region, plan: RegionPlan, statistics: dict[int, Statistics]
) -> dict[str, Weights]:
    """Returns the 8-bit weights of each step that has some, by the step's name."""
    weights = {}
    for step in (step for step in plan.steps if step.kind in WEIGHTED):
        layer, *fused = (region.operation(region.nodes[number]) for number in step.nodes)
        norm = next((other.options for other in fused if other.kind == "batch_norm"), None)
        weight, bias = folded(layer.options, norm)
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise ValueError(
                f"quantize_model: {region.qualified(step.name)} or its batch norm holds NaN or "
                "infinity, but finite weights are expected"
            )
        source = step.inputs[0]
        means = statistics[source].channel_means()
        weights[step.name] = rounded(weight, bias, plan.encodings[source].scale, means)
    return weights


def folded(layer: dict[str, Any], norm: dict[str, Any] | None) -> tuple[Tensor, Tensor]:
    """Returns the float64 weight and bias that do what a layer and its batch norm do."""
    weight = layer["weight"].double()
    bias = weight.new_zeros(len(weight)) if layer["bias"] is None else layer["bias"].double()
    if norm is None:
        return weight, bias
    gain = (norm["var"].double() + norm["eps"]).rsqrt()
    if norm["weight"] is not None:
        gain = gain * norm["weight"]
    bias = (bias - norm["mean"]) * gain
    return weight * gain.view(-1, 1, 1, 1), bias if norm["bias"] is None else bias + norm["bias"]


def rounded(weight: Tensor, bias: Tensor, input_scale: float, input_means: Tensor) -> Weights:
    """Returns the int8 weight, int32 bias and per-channel scale.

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
    return Weights(whole.to(torch.int8), (corrected / input_scale).round().to(torch.int32), scale)
