"""Rebuilds a quantized model from its plan, after checking that the float model fits the plan."""

from collections.abc import Callable

from torch import nn

from .._core import migrations
from .._graph.description import describe_class, first_difference
from .._graph.tracer import Untraceable, is_torch_layer
from ._assembly import KINDS, Converted, build_layers, install
from ._plan import FRONT_END, Plan, RegionPlan, reporting_damage
from ._regions import Region
from ._wiring import wire

_CALLER = "load_quantized"


def rebuild(model: nn.Module, plan: Plan) -> nn.Module:
    """Turns `model`, which must be a private copy, into the 8-bit one with blank weights."""
    with reporting_damage(_CALLER):
        if plan.version == migrations.QUANTIZED_VERSION:
            migrations.complete_quantized_plan(
                plan, model, describe_class, _traced, _differing, wire=wire
            )
        model = nn.Sequential(model).eval() if plan.wrapped else model
        return install(model, [_rebuilt(model, plan, part) for part in plan.regions])


def _rebuilt(model: nn.Module, plan: Plan, part: RegionPlan) -> Converted:
    unknown = {layer.kind for layer in part.layers.values()} - KINDS
    if unknown := unknown | ({part.front_end} - {FRONT_END}):
        raise ValueError(
            f"{_CALLER}: the state dict needs {sorted(unknown)}, which this highway_ext does not "
            "have. Upgrade highway_ext."
        )
    named = dict(_submodule(model, part.path).named_modules(remove_duplicate=False))
    leaves = {named.get(path) for path in part.leaves}
    region = _traced(model, plan, part, leaves.__contains__)
    if difference := first_difference(region.nodes, region.description(), part.description):
        raise _differing(part, difference.found, difference.stored)
    return build_layers(region, part, {})


def _traced(
    model: nn.Module, plan: Plan, part: RegionPlan, was_leaf: Callable[[nn.Module], bool]
) -> Region:
    """Traces a region with the leaves that it had when the plan was made."""
    closed = {_submodule(model, path): "it was not entered" for path in plan.closed}
    module = _submodule(model, part.path)
    try:
        return Region(
            part.path, module, part.arity, closed, lambda m: was_leaf(m) or is_torch_layer(m)
        )
    except Untraceable as error:
        culprit = type(error.culprit).__name__
        raise _another_architecture(f"its {culprit} cannot be traced: {error}") from None


def _submodule(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        raise _another_architecture(f"it has no module {path!r}") from None


def _differing(part: RegionPlan, found: str | None, stored: str | None) -> ValueError:
    within = f"in {part.path}, " if part.path else ""
    return _another_architecture(f"{within}it has {found}, but state_dict has {stored}")


def _another_architecture(detail: str) -> ValueError:
    return ValueError(f"{_CALLER}: float_model is of another architecture: {detail}")
