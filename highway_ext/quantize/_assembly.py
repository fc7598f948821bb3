"""Puts a plan's 8-bit layers and programs into a model."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import nn

from ._blocks import make_block
from ._graphs.code import Parameters
from ._graphs.graph import Graph
from ._plan import Plan, RegionPlan, Step
from ._program import Program
from ._watch import Watch
from ._weighted import QuantizedLayer
from ._wiring import Unwirable, Wiring
from .rules import RULES, WeightedRule

_ANCHOR = "_device_anchor"


def weighted_steps(region: RegionPlan) -> list[Step]:
    return [step for step in region.steps if isinstance(RULES[step.kind], WeightedRule)]


def programs_of(plan: Plan, *, whole_regions_only: bool = False) -> dict[str, Graph]:
    """Returns the program of each region, and of each block in one that can run by itself.

    A block's program serves when the Python around it runs, as in another method of the model.
    """
    programs = {each.graph.scope.path: Wiring(each, each.graph).program() for each in plan.regions}
    calls = Counter(scope.path for region in plan.regions for scope in region.graph.scopes)
    calls.update(
        n.target for region in plan.regions for n in region.graph.nodes if n.op == "module"
    )
    for region in [] if whole_regions_only else plan.regions:
        heads = [step.nodes[0] for step in weighted_steps(region)]
        for scope in region.graph.scopes[1:]:
            # A module that is called twice has other scales each time.
            is_wanted = calls[scope.path] == 1 and any(number in scope for number in heads)
            if is_wanted and (part := region.graph.part(scope)) and part.can_give_up():
                with suppress(Unwirable):
                    programs[scope.path] = Wiring(region, part).program()
    return programs


def _stood_for(module: nn.Module, called: set[nn.Module]) -> list[nn.Module]:
    """Returns the modules within `module` whose Python a program does not run."""
    found = []
    for child in module.children():
        if child not in called:
            found += [child, *_stood_for(child, called)]
    return found


def add_anchor(model: nn.Module, like: torch.Tensor) -> None:
    """Leaves the model a parameter, since users ask for `next(model.parameters()).device`."""
    if next(model.parameters(), None) is None:
        model.register_parameter(_ANCHOR, nn.Parameter(like.new_empty(0), requires_grad=False))


def install(
    model: nn.Module, plan: Plan, layers: Mapping[str, QuantizedLayer], programs: dict[str, Graph]
) -> None:
    """Changes `model`, which must be a private copy. `layers` are by their steps' names."""
    blocks = {path: model.get_submodule(path) for path in programs}
    parameters = {path: Parameters.of(block.forward) for path, block in blocks.items()}
    like = next(model.parameters(), None)
    steps = [step for region in plan.regions for step in weighted_steps(region)]
    for step in sorted(steps, key=lambda step: not step.replaces):
        if step.replaces:
            layers[step.name].replace(model.get_submodule(step.name), step)
        else:
            owner, _, name = step.name.rpartition(".")
            model.get_submodule(owner).add_module(name, layers[step.name])
    if like is not None:
        add_anchor(model, like)
    make_block(model, is_model=True)
    for path, block in blocks.items():
        if path and not isinstance(block, QuantizedLayer):
            make_block(block)
    for path, block in blocks.items():
        program = Program(programs[path].trimmed(), parameters[path])
        called = {
            model.get_submodule(node.target) for node in program.graph.nodes if node.op == "module"
        }
        program.watch = Watch(block, list(dict.fromkeys(_stood_for(block, called))))
        block._program = program  # type: ignore[assignment]
