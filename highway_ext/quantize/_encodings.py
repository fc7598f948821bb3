"""Gives each 8-bit tensor a dtype, a scale and a zero point."""

import math
from collections import defaultdict

import numpy as np
import torch

from .._graph.operations import readers_of
from ..int8._layers import Encoding
from ._calibration import Statistics
from ._plan import TRANSPARENT, RegionPlan, Step
from ._regions import Region

# A zero point costs the convolution time. It is used where float code gives a range with one side
# this many times the other, as SiLU does: a symmetric range would waste nearly half the values.
_LOPSIDED = 4
# How much coarser a tensor with other readers may become, to share a concatenation's scale.
_COARSER = 1.25
_SMALLEST_RANGE = 1e-12


def choose_encodings(
    region: Region, plan: RegionPlan, statistics: dict[int, Statistics]
) -> dict[int, Encoding]:
    producers = {step.output: step for step in plan.steps if not step.writes_float}
    origins: dict[int, int] = {}  # the tensor whose encoding each one has
    for number in sorted(statistics):
        step = producers.get(number)
        origins[number] = origins[step.inputs[0]] if step and step.kind in TRANSPARENT else number

    encodings = {}
    for number in sorted(set(origins.values())):
        low, high = statistics[number].range()
        if not math.isfinite(high - low):
            name = region.qualified(region.name_of(region.nodes[number]))
            raise ValueError(
                f"quantize_model: the output of {name} ranges from {low} to {high} on "
                "calibration_data, but finite values are expected"
            )
        encodings[number] = _covering(low, high, producers.get(number))
    _share_with_concatenations(region, plan.steps, origins, encodings)
    return {number: encodings[origin] for number, origin in origins.items()}


def _covering(low: float, high: float, producer: Step | None) -> Encoding:
    if high - low < _SMALLEST_RANGE:  # It was never seen to vary, so any usable range will do.
        low, high = (0.0 if producer and producer.activation else -1.0), 1.0
    if low == 0:
        scale, zero_point, dtype = high / 255, 0, torch.uint8
    elif producer is None and max(high, -low) > _LOPSIDED * min(high, -low):
        scale, dtype = (high - low) / 255, torch.uint8
        zero_point = round(-low / scale)
    else:
        scale, zero_point, dtype = max(high, -low) / 127, 0, torch.int8
    return Encoding(float(np.float32(scale)), zero_point, dtype)


def _share_with_concatenations(
    region: Region, steps: list[Step], origins: dict[int, int], encodings: dict[int, Encoding]
) -> None:
    """Gives a concatenation's inputs its own encoding, so that they are rounded only once."""
    passing = {step.output for step in steps if step.kind in TRANSPARENT}
    starts, outputs = {step.nodes[0] for step in steps}, {step.output for step in steps}
    readers: dict[int, set[int]] = defaultdict(set)
    for number, origin in origins.items():
        found = {region.numbers[reader] for reader in readers_of(region.nodes[number])} - passing
        # If the tensor starts as float, float code reads the exact values, so only steps count.
        readers[origin] |= found if number in outputs else found & starts
    settled: set[int] = set()
    for step in reversed(steps):
        if step.kind != "cat" or step.writes_float:
            continue
        shared = encodings[step.output]
        for origin in {origins[number] for number in step.inputs} - settled:
            own = encodings[origin]
            close = own[1:] == shared[1:] and own.scale <= shared.scale <= _COARSER * own.scale
            if close or readers[origin] == {step.output}:
                encodings[origin] = shared
                settled.add(origin)
