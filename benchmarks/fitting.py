"""Fits the rates by which a kernel is chosen to the times that a card has shown."""

import collections
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls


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
