"""Makes the module that carries out each step of a plan."""

from typing import Any

import torch
from torch import nn

from ..int8._prepared import PreparedConv2d
from . import _layers, _weights
from ._calibration import Statistics
from ._plan import WEIGHTED, RegionPlan, Step
from ._regions import Region


def make_modules(
    region: Region, plan: RegionPlan, statistics: dict[int, Statistics] | None
) -> dict[str, nn.Module]:
    """Without statistics, the weights are blanks for a state dict to fill."""
    modules: dict[str, nn.Module] = {}
    for step in plan.steps:
        if step.kind in WEIGHTED:
            modules[step.name] = _convolution(region, plan, step, statistics)
        elif step.kind != "flatten":
            inputs = [plan.encodings[number] for number in step.inputs]
            output = None if step.writes_float else plan.encodings[step.output]
            modules[step.name] = _layers.BY_KIND[step.kind](inputs, output, step.activation)
    return modules


def _convolution(
    region: Region, plan: RegionPlan, step: Step, statistics: dict[int, Statistics] | None
) -> PreparedConv2d:
    layer, *fused = (region.operation(region.nodes[number]) for number in step.nodes)
    source = plan.encodings[step.inputs[0]]
    if statistics is None:
        weight = torch.zeros_like(layer.options["weight"], dtype=torch.int8)
        bias, scale = weight.new_zeros(len(weight), dtype=torch.int32), weight.new_ones(()).float()
    else:
        norm = next((other.options for other in fused if other.kind == "batch_norm"), None)
        means = statistics[step.inputs[0]].channel_means()
        exact = _weights.folded(layer.options, norm)
        if not all(tensor.isfinite().all() for tensor in exact):
            raise ValueError(
                f"quantize_model: {region.qualified(step.name)} or its batch norm holds NaN or "
                "infinity, but finite weights are expected"
            )
        weight, bias, scale = _weights.rounded(*exact, source.scale, means)

    options: dict[str, Any] = {
        k: v for k, v in layer.options.items() if k not in ("weight", "bias")
    }
    options["out_dtype"] = torch.float32
    if not step.writes_float:
        names = "output_scale", "output_zero_point", "out_dtype"
        options.update(zip(names, plan.encodings[step.output], strict=True))
    for residual in step.inputs[1:]:
        options["residual_dtype"] = torch.float32
        if residual in plan.byte_outputs():
            names = "residual_scale", "residual_zero_point", "residual_dtype"
            options.update(zip(names, plan.encodings[residual], strict=True))
    return PreparedConv2d(
        weight,
        bias,
        input_dtype=source.dtype,
        input_scale=source.scale,
        input_zero_point=source.zero_point,
        weight_scale=scale,
        activation=step.activation,
        **options,
    )
