"""Which faults a campaign runs, on which images, in which order, and in which shard."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from ..._sites.fault import STORED_SITES
from ..._sites.sites import Kind, Site
from .._table import Target
from ._draws import Binomial, draw, key_of, permuted
from ._space import Space

Shard = tuple[int, int]
WHOLE: Shard = (0, 1)


def _to_json(target: Target) -> dict[str, Any]:
    sites = {
        site.name.lower(): {"shape": list(shape), "width": target.widths[site]}
        for site, shape in target.shapes.items()
    }
    found = {"layer": target.layer, "call": target.call, "steps": target.steps, "sites": sites}
    return found | {"tied": list(target.tied)} if target.tied else found


def _target(
    layer: str, call: int | None, steps: int, sites: dict[str, Any], tied: Sequence[str] = ()
) -> Target:
    shapes = {Site[name.upper()]: tuple(site["shape"]) for name, site in sites.items()}
    widths = {Site[name.upper()]: site["width"] for name, site in sites.items()}
    return Target(layer, call, shapes, widths, steps, tuple(tied))


@dataclass(frozen=True)
class Plan:
    """A plan determines every trial, so a results file stores the plan and no faults."""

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

    @cached_property
    def all_targets(self) -> list[Target]:
        """The list that a FAULT row's `target` is an index of."""
        return self.targets + self.lasting

    def space(self, site: str) -> Space:
        chosen: Sequence[int] = self.layers
        if site in STORED_SITES and self.lasting:
            chosen = range(len(self.targets), len(self.all_targets))
        return Space(self.all_targets, chosen, Site[site.upper()], self.bits, self.bits_per_fault)

    @cached_property
    def trials(self) -> list["Trials"]:
        return [Trials(self, number) for number in range(len(self.sites))]

    def trial_of(self, number: int) -> tuple["Trials", range]:
        """Returns the site's trials that hold a row of the campaign, and its place in them."""
        trials = next(each for each in self.trials if number < each.first_row + each.count)
        return trials, range(trials.count)[number - trials.first_row :][:1]

    def spans(self, shard: Shard) -> list[tuple["Trials", range]]:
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


class Trials:
    """One site's trials.

    They are dealt evenly to the images, which are shuffled into slots, and are numbered slot by
    slot. An image's n-th trial is the n-th of its own shuffle of the space, whatever the size of
    the campaign. At a bit error rate, each trial takes a binomial number from its own shuffle.
    """

    def __init__(self, plan: Plan, number: int) -> None:
        self.number, self.site, self.count = number, plan.sites[number], plan.samples[number]
        self.first_row = sum(plan.samples[:number])
        self._space, self._images = plan.space(self.site), plan.images
        self._kind = Kind[plan.kind.upper()]
        self._value = None if plan.value is None else float.fromhex(plan.value)
        self._order_key, self._key = key_of(plan.seed, "images"), key_of(plan.seed, self.site)
        self._each, self._odd = divmod(self.count, plan.images)
        rate = plan.bit_error_rate
        self._binomial = None if rate is None else Binomial(self._space.size, rate)
        self.most_faults = 1 if self._binomial is None else max(1, self._binomial.most)

    def _first_of(self, slots: Any) -> Any:
        return slots * self._each + np.minimum(slots, self._odd)

    def slots(self, trials: range) -> np.ndarray:
        numbers = np.arange(trials.start, trials.stop)
        among_odd = numbers // (self._each + 1)
        among_even = (numbers - self._odd) // max(self._each, 1)
        return np.where(among_odd < self._odd, among_odd, among_even)

    def images_in(self, slots: range) -> np.ndarray:
        return permuted(np.arange(slots.start, slots.stop), self._order_key, self._images)

    def images(self, trials: range) -> np.ndarray:
        slots = self.slots(trials)
        return self.images_in(range(slots[0], slots[-1] + 1))[slots - slots[0]]

    def _keys_and_turns(self, trials: range) -> tuple[np.ndarray, np.ndarray]:
        turns = np.arange(trials.start, trials.stop) - self._first_of(self.slots(trials))
        return draw(self._key, self.images(trials)), turns

    def one_in_each_layer(self) -> np.ndarray:
        return self._space.faults(self._space.first_of_each_layer(), self._kind, self._value)

    def fault_counts(self, trials: range) -> np.ndarray:
        if self._binomial is None:
            return np.ones(len(trials), np.int64)
        return self._binomial(draw(*self._keys_and_turns(trials)))

    def faults(self, trials: range) -> np.ndarray:
        """Returns FAULT rows in order of `trial`, which counts from the range's start."""
        keys, turns = self._keys_and_turns(trials)
        owners = np.arange(len(trials))
        if self._binomial is not None:
            counts = self.fault_counts(trials)
            owners = np.repeat(owners, counts)
            keys = draw(keys, turns)[owners]
            turns = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
        numbers = permuted(turns, keys, self._space.size)
        table = self._space.faults(numbers, self._kind, self._value)
        table["trial"] = owners
        return table
