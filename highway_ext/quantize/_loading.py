"""Rebuilds a quantized model from its plan, with blank weights."""

import torch
from torch import nn

from .._core import migrations
from .._core.models import device_of
from .._graph.tracer import Untraceable
from .._graph.tracing import trace
from ._architecture import require_architecture
from ._assembly import install, programs_of, weighted_steps
from ._blocks import make_block
from ._copying import settle
from ._graphs.code import Parameters, compiled
from ._graphs.templates import Opaque
from ._plan import Plan, reporting_damage, version_of
from ._weighted import blank_tensors, layer_of
from ._wiring import Unwirable
from .rules import RULES

_CALLER = "load_quantized"


def rebuild(model: nn.Module, text: bytes) -> nn.Module:
    """`model` must be a private copy."""
    if version_of(_CALLER, text) == migrations.QUANTIZED_VERSION:
        with reporting_damage(_CALLER):
            model = migrations.quantized_model(model, text, trace, Untraceable)
        make_block(model, is_model=True)
    else:
        model = _rebuilt(model, Plan.from_json(_CALLER, text))
    model._plan_json = text  # type: ignore[assignment]
    return model


def _rebuilt(model: nn.Module, plan: Plan) -> nn.Module:
    if unknown := {step.kind for region in plan.regions for step in region.steps} - RULES.keys():
        raise ValueError(
            f"{_CALLER}: the state dict needs {sorted(unknown)}, which this highway_ext does not "
            "have. Upgrade highway_ext."
        )
    settle(model)
    model = nn.Sequential(model).eval() if plan.wrapped else model
    with reporting_damage(_CALLER, Opaque, Unwirable):
        for region in plan.regions:
            compiled(region.graph, Parameters((), {}))  # It refuses a damaged graph.
        require_architecture(model, plan)
        layers = {}
        for region in plan.regions:
            for step in weighted_steps(region):
                caller = model.get_submodule(region.graph.scope_of(step.nodes[0]).path)
                device = device_of(caller, device_of(model, torch.device("cpu")))
                layers[step.name] = layer_of(region, step, *blank_tensors(region, step, device))
        install(model, plan, layers, programs_of(plan))
    return model
