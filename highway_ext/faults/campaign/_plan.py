"""Which faults a campaign runs, on which images, in which order, and in which shard."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from ..._sites.fault import STORED_SITES
from ..._sites.sites import Site
from .._table import Target
from . import _entries
from ._space import Space
from ._trials import DrawnTrials, ListedTrials, Trials

Shard = tuple[int, int]
WHOLE: Shard = (0, 1)


def _to_json(target: Target) -> dict[str, Any]:
    sites = {
        site.name.lower(): {"shape": list(shape), "width": target.widths[site]}
        for site, shape in target.shapes.items()
    }
    found = {"layer": target.layer, "call": target.call, "steps": target.steps, "sites": sites}
    others = {"tied": list(target.tied), "parameter": target.parameter, "forward": target.forward}
    return found | {name: value for name, value in others.items() if value not in (None, [])}


def _target(
    layer: str,
    call: int | None,
    steps: int,
    sites: dict[str, Any],
    tied: Sequence[str] = (),
    **others: Any,
) -> Target:
    shapes = {Site[name.upper()]: tuple(site["shape"]) for name, site in sites.items()}
    widths = {Site[name.upper()]: site["width"] for name, site in sites.items()}
    return Target(layer, call, shapes, widths, steps, tuple(tied), **others)


@dataclass(frozen=True)
class Plan:
    """A plan determines every trial, so a results file stores the plan and no drawn faults."""

    targets: list[Target]  # every call
    images: int
    seed: int
    sites: list[str]
    layers: list[int]  # the places in `targets` that take faults
    kind: str
    value: str | None  # in hexadecimal, since JSON has no infinity
    bits: list[int]
    bits_per_fault: int
    bit_error_rate: float | None
    confidence: float
    samples: list[int]  # for each site
    # The weights and biases that take faults, each once. If there are none, each call has its own.
    lasting: list[Target]
    per: str = "image"  # or "dataset", where each trial meets every input
    adjacent: bool = False
    listed: list[Any] | None = None  # the user's own faults, as JSON, in place of drawn ones

    @cached_property
    def all_targets(self) -> list[Target]:
        """The list that a FAULT row's `target` is an index of."""
        return self.targets + self.lasting

    def space(self, site: str) -> Space:
        chosen: Sequence[int] = self.layers
        if site in STORED_SITES and self.lasting:
            chosen = range(len(self.targets), len(self.all_targets))
        effect = self.bits, self.bits_per_fault, self.adjacent
        return Space(self.all_targets, chosen, Site[site.upper()], *effect)

    @cached_property
    def struck(self) -> list[int]:
        """The places in `all_targets` of those that can take a fault."""
        if self.listed is not None:
            return [*self.layers, *range(len(self.targets), len(self.all_targets))]
        return sorted({number for site in self.sites for number in self.space(site).targets})

    @cached_property
    def entries(self) -> list[_entries.Entry]:
        return list(map(_entries.from_json, self.listed or ()))

    @cached_property
    def layer_names(self) -> list[str]:
        listed = (fault.layer or "" for entry in self.entries for fault in entry)
        return list(dict.fromkeys([*(target.layer for target in self.all_targets), *listed]))

    @cached_property
    def layer_of_target(self) -> np.ndarray:
        places = {name: number for number, name in enumerate(self.layer_names)}
        return np.array([places[target.layer] for target in self.all_targets])

    @cached_property
    def groupings(self) -> tuple[str, ...]:
        """Those of "layer" and "bit" that every trial has just one of."""
        if self.listed is None:
            has_layer, has_bit = self.bit_error_rate is None, self.bits_per_fault > 0
        else:
            has_layer = all(len({fault.layer for fault in entry}) == 1 for entry in self.entries)
            has_bit = all(len(entry) == 1 and entry[0].bits for entry in self.entries)
        return ("layer", "bit")[: has_layer + (has_layer and has_bit)]

    @cached_property
    def trials(self) -> list[Trials]:
        if self.listed is not None:
            return [ListedTrials(self)]
        return [DrawnTrials(self, number) for number in range(len(self.sites))]

    def trial_of(self, number: int) -> tuple[Trials, range]:
        """Returns the site's trials that hold a row of the campaign, and its place in them."""
        trials = next(each for each in self.trials if number < each.first_row + each.count)
        return trials, range(trials.count)[number - trials.first_row :][:1]

    def spans(self, shard: Shard) -> list[tuple[Trials, range]]:
        """Returns a shard's part of each site. It is one run of trials, so needs few images."""
        index, count = shard
        spans = []
        for trials in self.trials:
            # Each site's odd trials go to the shards after those that took the last site's.
            each, odd = divmod(trials.count, count)
            turn = (index - trials.first_row) % count
            start = turn * each + min(turn, odd)
            spans.append((trials, range(start, start + each + (turn < odd))))
        return spans

    def to_json(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self)} | {
            "targets": list(map(_to_json, self.targets)),
            "lasting": list(map(_to_json, self.lasting)),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        found = dict(stored)
        for name in "targets", "lasting":
            found[name] = [_target(**each) for each in stored[name]]
        return cls(**found)
