"""Gives each 8-bit tensor a dtype, a scale and a zero point."""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..int8._layers import Encoding
from ._calibration import Statistics
from ._plan import RegionPlan, Step
from .rules import RULES, WeightedRule

# A zero point costs the convolution a little time. It is used where a range has one side this many
# times the other, as after SiLU: a symmetric range would waste nearly half the values.
_LOPSIDED = 4
# How much coarser a tensor with other readers may become, to share a concatenation's scale.
_COARSER = 1.25
# Pooled features have one value for each image, so calibration sees little of their range.
_POOLED_MARGIN = 1.75
_SMALLEST_RANGE = 1e-12


def choose_encodings(
    plan: RegionPlan, statistics: dict[int, Statistics], gains: dict[int, Tensor]
) -> dict[int, Encoding]:
    producers = {n: step for step in plan.steps if not step.writes_float for n in step.outputs}
    numbers = {n for step in plan.steps for n in RULES[step.kind].byte_inputs(step)} | {*producers}
    origins: dict[int, int] = {}  # the tensor whose encoding each one has
    for number in sorted(numbers):
        step = producers.get(number)
        is_passed = step and RULES[step.kind].keeps_encoding
        origins[number] = origins[step.inputs[0]] if step and is_passed else number

    encodings, tokens = {}, plan.tokens()
    for number in sorted(set(origins.values())):
        below, above = (statistics[number].extremes() * gains.get(number, 1)).amax(1).tolist()
        if number not in tokens and math.prod(plan.graph.forms[number].shape[2:]) == 1:
            below, above = below * _POOLED_MARGIN, above * _POOLED_MARGIN
        encodings[number] = _covering(-below, above, producers.get(number))
    _share_with_concatenations(plan, origins, encodings)
    return {number: encodings[origin] for number, origin in origins.items()}


def _covering(low: float, high: float, producer: Step | None) -> Encoding:
    if high - low < _SMALLEST_RANGE:  # It was never seen to vary, so any usable range will do.
        low, high = (0.0 if producer and producer.activation in ("relu", "relu6") else -1.0), 1.0
    is_linear = (
        producer and isinstance(RULES[producer.kind], WeightedRule) and not producer.is_curved
    )
    if low == 0:
        scale, zero_point, dtype = high / 255, 0, torch.uint8
    elif not is_linear and max(high, -low) > _LOPSIDED * min(high, -low):
        scale, dtype = (high - low) / 255, torch.uint8
        zero_point = round(-low / scale)
    else:
        scale, zero_point, dtype = max(high, -low) / 127, 0, torch.int8
    return Encoding(float(np.float32(scale)), zero_point, dtype)


def _share_with_concatenations(
    plan: RegionPlan, origins: dict[int, int], encodings: dict[int, Encoding]
) -> None:
    """Gives a concatenation's inputs its own encoding, so that they are rounded only once."""
    steps, all_readers = plan.steps, plan.graph.readers()
    passing = {step.nodes[0] for step in steps if RULES[step.kind].keeps_encoding}
    starts, outputs = {step.nodes[0] for step in steps}, {n for step in steps for n in step.outputs}
    readers: dict[int, set[int]] = defaultdict(set)
    for number, origin in origins.items():
        found = {reader.number if reader else -1 for reader in all_readers[number]} - passing
        # If the tensor starts as float, float code reads the exact values, so only steps count.
        readers[origin] |= found if number in outputs else found & starts
    joins = {
        s.nodes[0]: s
        for s in steps
        if s.kind == "cat" and not s.writes_float and "norm" not in s.options
    }
    settled: set[int] = set()
    for step in reversed(joins.values()):
        inputs = {origins[number] for number in step.inputs}
        # In a dense block a later concatenation has all these inputs too.
        if inputs <= settled and step.output not in settled:
            later = encodings[min(inputs)]
            if all(encodings[n] == later for n in inputs) and _is_close(
                encodings[step.output], later
            ):
                encodings[step.output] = later
        shared = encodings[step.output]
        for origin in inputs - settled:
            uses = [joins[n].output if n in joins else origin for n in readers[origin]]
            if all(_is_close(encodings[use], shared) for use in uses):
                encodings[origin] = shared
                settled.add(origin)


def _is_close(own: Encoding, shared: Encoding) -> bool:
    """Whether `shared`, which covers the same values and more, is nearly as fine."""
    return own.scale <= shared.scale <= _COARSER * own.scale
