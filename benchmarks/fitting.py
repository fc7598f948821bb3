"""Fits the rates by which a kernel is chosen to the times that a card has shown."""

import collections
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

_SCALES = 1, 0.98, 1.02, 0.95, 1.05, 0.92, 1.08, 0.88, 1.12, 0.85, 1.16


class Timed(NamedTuple):
    """One way to run a layer."""

    layer: Hashable
    line: str  # how its line of the table starts
    terms: Sequence[float]  # the amounts of work
    time: float


def rates_of(timed: list[Timed]) -> dict[str, np.ndarray]:
    """Each line's rates. An error counts as a share of the time, and less where a way is slow."""
    best: dict[Hashable, float] = {}
    for each in timed:
        best[each.layer] = min(each.time, best.get(each.layer, each.time))
    rates = {}
    for line in dict.fromkeys(each.line for each in timed):
        own = [each for each in timed if each.line == line]
        weights = np.array([best[each.layer] / each.time for each in own])
        shares = np.array([np.divide(each.terms, each.time) for each in own])
        rates[line], _ = nnls(shares * weights[:, None], weights)
    return _scaled_to_choose_well(timed, rates)


def _scaled_to_choose_well(
    timed: list[Timed], rates: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """A line that fits well overall may lean one way just where it meets a rival."""
    layers = np.unique([hash(each.layer) for each in timed], return_inverse=True)[1]
    lines, times = np.array([each.line for each in timed]), np.array([each.time for each in timed])
    expected = np.array([rates[each.line] @ each.terms for each in timed])

    def loss(expected: np.ndarray) -> float:
        order = np.lexsort((expected, layers))
        return float(np.log(times[order[np.unique(layers[order], return_index=True)[1]]]).sum())

    for line in rates:
        own = lines == line
        scale = min(_SCALES, key=lambda s: loss(np.where(own, s * expected, expected)))
        rates[line], expected = scale * rates[line], np.where(own, scale * expected, expected)
    return rates


def losses_of(timed: list[Timed], rates: dict[str, np.ndarray]) -> list[float]:
    """For each layer, the time of the way that the rates choose, over that of the quickest."""
    ways = collections.defaultdict(list)
    for each in timed:
        ways[each.layer].append(each)
    return [
        min(own, key=lambda each: rates[each.line] @ each.terms).time / min(e.time for e in own)
        for own in ways.values()
    ]


def report(timed: list[Timed]) -> str:
    """The table's lines as C++, and what a choice by them loses."""
    rates = rates_of(timed)
    lines = [
        f"    {{{line}, {{{', '.join(f'{rate:.3g}' for rate in np.trim_zeros(own, 'b'))}}}}},"
        for line, own in rates.items()
    ]
    losses = losses_of(timed, rates)
    mean, worst = statistics.geometric_mean(losses) - 1, max(losses) - 1
    summary = f"Over {len(losses)} layers, the choice loses {mean:.1%}, and at worst {worst:.0%}."
    return "\n".join([*lines, summary])
