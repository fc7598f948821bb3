"""A run of a plan's trials: which image each meets, and which faults."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._sites.sites import Kind
from .._inject_table import fault_of
from ._draws import Binomial, draw, key_of, permuted
from ._entries import Entry, site_of

if TYPE_CHECKING:
    from ._plan import Plan


def highest_bits(masks: np.ndarray) -> np.ndarray:
    powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
    return np.searchsorted(powers, masks.astype(np.uint64), side="right") - 1


class Trials(ABC):
    """They are dealt evenly to slots, and are numbered slot by slot. Each slot has an image.

    Trials that meet the whole data set all lie in one slot.
    """

    most_faults: int  # in a trial

    def __init__(self, plan: "Plan", first_row: int, count: int) -> None:
        self._plan, self.first_row, self.count = plan, first_row, count
        self._slots = plan.images if plan.per == "image" else 1
        self._each, self._odd = divmod(count, self._slots)

    def slots(self, trials: range) -> np.ndarray:
        numbers = np.arange(trials.start, trials.stop)
        among_odd = numbers // (self._each + 1)
        among_even = (numbers - self._odd) // max(self._each, 1)
        return np.where(among_odd < self._odd, among_odd, among_even)

    def images(self, trials: range) -> np.ndarray:
        slots = self.slots(trials)
        return self.images_in(range(slots[0], slots[-1] + 1))[slots - slots[0]]

    def _turns(self, trials: range) -> np.ndarray:
        """Returns each trial's place among those of its slot."""
        slots = self.slots(trials)
        firsts = slots * self._each + np.minimum(slots, self._odd)
        return np.arange(trials.start, trials.stop) - firsts

    @abstractmethod
    def images_in(self, slots: range) -> np.ndarray: ...

    @abstractmethod
    def sites(self, trials: range) -> np.ndarray:
        """Returns each trial's place in the plan's `sites`."""

    @abstractmethod
    def layers_and_bits(self, trials: range) -> tuple[np.ndarray, np.ndarray]:
        """Returns places in the plan's `layer_names`, and highest bits, where trials have those."""

    @abstractmethod
    def fault_counts(self, trials: range) -> np.ndarray: ...

    @abstractmethod
    def described(self, trials: range) -> list[Entry]:
        """Returns each trial's Faults."""


class DrawnTrials(Trials):
    """One site's trials.

    The images are shuffled into the slots. An image's n-th trial is the n-th of its own shuffle of
    the space, whatever the size of the campaign. At a bit error rate, each trial takes a binomial
    number from its own shuffle.
    """

    def __init__(self, plan: "Plan", number: int) -> None:
        super().__init__(plan, sum(plan.samples[:number]), plan.samples[number])
        self._number, self.site = number, plan.sites[number]
        self._space, self._kind = plan.space(self.site), Kind[plan.kind.upper()]
        self._value = None if plan.value is None else float.fromhex(plan.value)
        self._order_key, self._key = key_of(plan.seed, "images"), key_of(plan.seed, self.site)
        rate = plan.bit_error_rate
        self._binomial = None if rate is None else Binomial(self._space.size, rate)
        self.most_faults = 1 if self._binomial is None else max(1, self._binomial.most)

    def images_in(self, slots: range) -> np.ndarray:
        return permuted(np.arange(slots.start, slots.stop), self._order_key, self._slots)

    def sites(self, trials: range) -> np.ndarray:
        return np.full(len(trials), self._number)

    def layers_and_bits(self, trials: range) -> tuple[np.ndarray, np.ndarray]:
        faults = self.faults(trials)
        return self._plan.layer_of_target[faults["target"]], highest_bits(faults["operand"])

    def _keys_and_turns(self, trials: range) -> tuple[np.ndarray, np.ndarray]:
        return draw(self._key, self.images(trials)), self._turns(trials)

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
        if self._kind == Kind.RANDOM:
            table["operand"] = draw(keys, turns) >> np.uint64(1)  # A seed is not negative.
        return table

    def described(self, trials: range) -> list[Entry]:
        parts = np.split(self.faults(trials), np.cumsum(self.fault_counts(trials))[:-1])
        return [tuple(fault_of(self._plan.all_targets, row) for row in rows) for rows in parts]


class ListedTrials(Trials):
    """The user's list: all of it on the first input, then on the second, and so on."""

    def __init__(self, plan: "Plan") -> None:
        super().__init__(plan, 0, sum(plan.samples))
        entries, layers = plan.entries, {name: n for n, name in enumerate(plan.layer_names)}

        def column(values: Any) -> np.ndarray:
            return np.fromiter(values, np.int64, len(entries))

        self._sites = column(plan.sites.index(site_of(entry)) for entry in entries)
        self._layers = column(layers[entry[0].layer or ""] for entry in entries)
        self._bits = column(max((b for f in entry for b in f.bits), default=0) for entry in entries)
        self._counts = column(map(len, entries))
        self.most_faults = int(self._counts.max())

    def entries(self, trials: range) -> np.ndarray:
        """Returns each trial's place in the list."""
        return self._turns(trials)

    def images_in(self, slots: range) -> np.ndarray:
        return np.arange(slots.start, slots.stop)

    def sites(self, trials: range) -> np.ndarray:
        return self._sites[self.entries(trials)]

    def layers_and_bits(self, trials: range) -> tuple[np.ndarray, np.ndarray]:
        return self._layers[self.entries(trials)], self._bits[self.entries(trials)]

    def fault_counts(self, trials: range) -> np.ndarray:
        return self._counts[self.entries(trials)]

    def described(self, trials: range) -> list[Entry]:
        return [self._plan.entries[number] for number in self.entries(trials)]
