"""Gives narrow channels a gain, so that they use more of an 8-bit tensor's range.

The layer that writes the tensor has the gains folded into its filters, and those that read it have
their inverses. In effect each channel has a scale of its own, at no cost. Only a tensor that comes
from float code has to be multiplied.
"""

import torch
from torch import Tensor

from ._calibration import Statistics
from ._plan import RegionPlan, Step
from .rules import RULES, WeightedRule

# A channel's range is known less well than the whole tensor's, so it gets this much room to spare.
# It gets more if it has been seen in under a million values: twice as much for three thousand.
_HEADROOM, _PLENTY, _DOUBT = 1.25, 1e6, 0.12
_LARGEST_GAIN = 32
# A dense filter has one scale for all its input channels, so it takes on some of their spread. It
# gets this power of the gains.
_DENSE_SHARE = 0.5
# The least geometric mean of gains that is worth having, with a multiplication and without.
_LEAST_USEFUL, _LEAST_FREE = 1.3, 1.05


def _groups(plan: RegionPlan) -> list[list[int]]:
    """Groups the tensors that must have the same gains, and leaves out those that can have none."""
    groups: dict[int, list[int]] = {}
    barred, written = set(), plan.byte_outputs()
    for step in plan.steps:
        rule = RULES[step.kind]
        is_weighted = isinstance(rule, WeightedRule)
        groups.setdefault(step.inputs[0], [step.inputs[0]])
        joined = step.outputs
        operands = written.intersection(step.inputs[1:]) if is_weighted else rule.step_inputs(step)
        for number in operands:
            joined += [n for n in groups.get(number, [number]) if n not in joined]
        groups |= dict.fromkeys(joined, joined)
        # A layer with weights multiplies by the gains after a curve, but adds a residual before it.
        adds_first = len(step.inputs) > 1 and "residual_last" not in step.options
        loses_gains = (
            (adds_first or not is_weighted) if step.is_curved else step.activation == "relu6"
        )
        if loses_gains or not (is_weighted or rule.keeps_gains):
            barred.update(step.outputs)
    barred |= plan.tokens()
    barred |= {number for number in groups if len(plan.graph.forms[number].shape) != 4}
    distinct = {id(group): group for group in groups.values()}.values()
    return [group for group in distinct if barred.isdisjoint(group)]


def _is_depthwise(step: Step) -> bool:
    return step.options["filters"][1] == 1 and step.options.get("groups", 1) > 1


def choose_gains(plan: RegionPlan, statistics: dict[int, Statistics]) -> dict[int, Tensor]:
    """Returns the gains of the tensors that have some, and notes their groups in the plan."""
    weighted = [step for step in plan.steps if isinstance(RULES[step.kind], WeightedRule)]
    written, all_readers = plan.byte_outputs(), plan.graph.readers()
    gains: dict[int, Tensor] = {}
    taken = {number for step in plan.steps for number in step.nodes}
    # These need no multiplication: only steps read them, and no float tensor is added to them.
    operands = {step.output: RULES[step.kind].step_inputs(step) for step in plan.steps}
    free = {output for output, own in operands.items() if written.issuperset(own[1:])} & written
    free = {n for n in free if all(each and each.number in taken for each in all_readers[n])}
    for numbers in _groups(plan):
        readers = [step for step in weighted if step.inputs[0] in numbers]
        is_depthwise = all(map(_is_depthwise, readers))
        is_free = free.issuperset(numbers)
        if not readers or not (is_depthwise or is_free):
            continue
        reach = torch.stack([statistics[number].extremes() for number in numbers]).amax(0)
        count = min(statistics[number].count for number in numbers)
        headroom = _HEADROOM * max(_PLENTY / count, 1) ** _DOUBT
        gain = _filling(reach, headroom, 1 if is_depthwise else _DENSE_SHARE)
        if gain.log().mean().exp() >= (_LEAST_FREE if is_free else _LEAST_USEFUL):
            gains |= dict.fromkeys(numbers, gain)
            plan.gains |= dict.fromkeys(numbers, numbers[0])
    return gains


def _filling(reach: Tensor, headroom: float, power: float) -> Tensor:
    """Returns gains that keep every channel within the range of the whole."""
    below, above = reach
    top = reach.max()
    # After SiLU and its like, every channel reaches about as far below zero, however narrow it is.
    bottom = top if below.max() > top / 4 else top / 8
    room = torch.minimum(top / above / headroom, bottom / below).nan_to_num(1)
    return room.clamp(1, _LARGEST_GAIN) ** power
