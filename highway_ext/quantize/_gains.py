"""Gives narrow channels a gain, so that they use more of an 8-bit tensor's range.

The layer that writes the tensor has the gains folded into its filters, and those that read it have
their inverses. In effect each channel has a scale of its own, at no cost. Only a tensor that comes
from float code has to be multiplied.
"""

import os
from collections import defaultdict

import torch
from torch import Tensor

from ._calibration import Statistics
from ._plan import RegionPlan, Step
from .rules import RULES, WeightedRule

# A channel's range is known less well than the whole tensor's, so it gets this much room to spare.
_HEADROOM = float(os.environ.get("HR", 1.5))
_LARGEST_GAIN = float(os.environ.get("LG", 32))
# A dense filter has one scale for all its input channels, so it takes on some of their spread. It
# gets this power of the gains.
_DENSE_SHARE = float(os.environ.get("DS", 0.5))
_LEAST_USEFUL = float(os.environ.get("LU", 1.5))  # as the geometric mean of the gains
_ALL = os.environ.get("ALL", "")


def _groups(plan: RegionPlan) -> tuple[dict[int, int], set[int]]:
    """Groups the tensors that must have the same gains, and finds the groups that can have none."""
    leaders: dict[int, int] = {}
    barred: set[int] = set()
    written = plan.byte_outputs()

    def leader(number: int) -> int:
        while leaders.setdefault(number, number) != number:
            number = leaders[number]
        return number

    for step in plan.steps:
        rule = RULES[step.kind]
        is_weighted = isinstance(rule, WeightedRule)
        joined = [*step.inputs[is_weighted:], step.output]
        for number in joined:
            leaders[leader(number)] = leader(step.output)
        leader(step.inputs[0])
        has_float_residual = is_weighted and not written.issuperset(step.inputs[1:])
        if step.writes_float or has_float_residual or step.activation == "relu6":
            barred.add(step.output)
        elif not (is_weighted or rule.keeps_gains):
            barred.add(step.output)
        if len(plan.graph.forms[step.inputs[0]].shape) != 4:
            barred.add(step.inputs[0])
    # A layer that writes float has only joined its residual, which it needs without gains.
    return {number: leader(number) for number in leaders}, set(map(leader, barred))


def _is_depthwise(step: Step) -> bool:
    return step.options["filters"][1] == 1 and step.options.get("groups", 1) > 1


def choose_gains(plan: RegionPlan, statistics: dict[int, Statistics]) -> dict[int, Tensor]:
    """Returns the gains of the tensors that have some, and notes their groups in the plan."""
    leaders, barred = _groups(plan)
    members: dict[int, list[int]] = defaultdict(list)
    for number, leader in leaders.items():
        if leader not in barred:
            members[leader].append(number)
    weighted = [step for step in plan.steps if isinstance(RULES[step.kind], WeightedRule)]
    written, gains = plan.byte_outputs(), {}
    for leader, numbers in members.items():
        readers = [step for step in weighted if step.inputs[0] in numbers]
        is_depthwise = bool(readers) and all(map(_is_depthwise, readers))
        is_free = written.issuperset(numbers)
        if not readers or not (is_depthwise or is_free or "f" in _ALL):
            continue
        reach = torch.stack([statistics[number].extremes() for number in numbers]).amax(0)
        gain = _filling(reach, 1 if is_depthwise else _DENSE_SHARE)
        if gain.log().mean().exp() >= _LEAST_USEFUL:
            gains |= dict.fromkeys(numbers, gain)
            plan.gains |= dict.fromkeys(numbers, leader)
    return gains


def _filling(reach: Tensor, power: float) -> Tensor:
    """Returns gains that keep every channel within the range of the whole."""
    below, above = reach
    top = reach.max()
    # After SiLU and its like, every channel reaches about as far below zero, however narrow it is.
    bottom = top if below.max() > top / 4 else top / float(os.environ.get("BT", 4))
    room = torch.minimum(top / above / _HEADROOM, bottom / below).nan_to_num(1)
    return room.clamp(1, _LARGEST_GAIN) ** power
