"""Gathers what the report says."""

from collections import Counter
from contextlib import suppress

from torch import nn

from ._assembly import weighted_steps
from ._calibrated import TOO_COSTLY, Calibrated, Key
from ._graphs.functions import label_of
from ._graphs.graph import is_within, joined
from ._graphs.templates import refs_in
from ._measuring import multiply_adds
from ._plan import Plan, RegionPlan, Step, Summary
from ._wiring import Wiring
from .rules import Unsupported

_WEIGHTED_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.Linear)


def work_of(calibrated: Calibrated, path: str, step: Step) -> int:
    """Returns a step's multiply-adds, over all calls of its region in the surveyed run."""
    recogniser = calibrated.recognisers[path]
    head, forms = recogniser.nodes[step.nodes[0]], recogniser.graph.forms
    weight = recogniser.operation(head).constants["weight"]
    shapes = forms[step.inputs[0]].shape, weight.shape, forms[head.number].shape
    calls = calibrated.survey.calls[path]
    return multiply_adds(label_of(head.target), *shapes) * sum(calls) // max([*calls[:1], 1])


def _work_name(calibrated: Calibrated, region: RegionPlan, step: Step) -> str:
    recogniser = calibrated.recognisers[region.graph.scope.path]
    names = [step.kind]
    for node in (recogniser.nodes[number] for number in step.nodes):
        with suppress(Unsupported):  # It is one of several calls that spell a layer.
            operation = recogniser.operation(node)
            if label_of(node.target) == "batch_norm":
                names.append("batch_norm")
            elif operation.kind != "gate":
                names.append(step.activation if operation.activation else operation.kind)  # type: ignore[arg-type]
    if "groups" in step.options and "filters" not in step.options:
        names.append("shuffle")
    is_general = names[0] == "activation" or (names[0] == "scaling" and "norm" in step.options)
    return " + ".join(dict.fromkeys(name for name in names[is_general:] if name != "contiguous"))


def _float_rows(
    calibrated: Calibrated, left_float: set[Key], effects: dict[Key, float]
) -> list[list[str]]:
    """A module that has no children and no steps has one row, and any other call has its own."""
    model, found = calibrated.model, calibrated.found
    rows: dict[str, list[str]] = {}
    for planner in calibrated.planners(left_float):
        graph = planner.graph
        stepped = {graph.scope_of(n).path for step in planner.plan().steps for n in step.nodes}
        for node in graph.nodes:
            reason, caller = planner.reasons.get(node.number), graph.scope_of(node.number).path
            if reason is None or node.op != "call" or not graph.forms.keys() & refs_in(node.result):
                continue
            if reason == TOO_COSTLY:
                reason += f" ({effects.get((graph.scope.path, node.number), 0):.2%})"
            module, label = model.get_submodule(caller), label_of(node.target)
            if module._modules or caller in stepped or not caller:
                rows.setdefault(joined(caller, label), [label, reason])
            elif caller not in rows or label.startswith(("conv", "linear")):
                rows[caller] = [type(module).__name__, reason]
    seen = {scope.path for each in calibrated.recognisers.values() for scope in each.graph.scopes}
    fetched = [
        n for each in calibrated.recognisers.values() for n in each.graph.nodes if n.op == "tensor"
    ]
    seen |= {node.target.rpartition(".")[0] for node in fetched}
    for path, module in model.named_modules():
        if path in found.kept and not any(is_within(path, k) for k in found.kept if k != path):
            rows[path or "(the model)"] = [type(module).__name__, found.kept[path]]
        elif isinstance(module, _WEIGHTED_LAYERS) and path not in seen and not found.is_kept(path):
            reason = found.closed.get(path) or calibrated.unconverted.get(path)
            rows[path] = [type(module).__name__, reason or "it was not called in calibration"]
    return [[name, *rest] for name, rest in rows.items()]


def summarise(
    calibrated: Calibrated,
    plan: Plan,
    left_float: set[Key],
    effects: dict[Key, float],
    error: float,
) -> Summary:
    summary = Summary(left_float=_float_rows(calibrated, left_float, effects), error=error)
    crossings, work, convolutions = Counter[str](), 0, 0
    for region in plan.regions:
        path, wiring = region.graph.scope.path, Wiring(region, region.graph)
        wiring.program()
        crossings += wiring.crossings
        for step in weighted_steps(region):
            own = work_of(calibrated, path, step)
            work += own
            convolutions += own * (step.kind != "linear")
        for step in (
            step for step in region.steps if step.kind not in ("flatten", "split", "contiguous")
        ):
            output = "float" if step.writes_float else region.encodings[step.output].dtype
            row = [
                step.name,
                _work_name(calibrated, region, step),
                str(output).removeprefix("torch."),
            ]
            summary.converted.append([*row, effects.get((path, step.nodes[0]))])
    survey, model = calibrated.survey, calibrated.model
    summary.multiply_adds = [work, survey.work, convolutions, survey.convolutions]
    summary.crossings = [crossings["in"], crossings["out"]]
    summary.closed = [
        [path or "(the model)", type(model.get_submodule(path)).__name__, reason]
        for path, reason in calibrated.found.closed.items()
    ]
    return summary
