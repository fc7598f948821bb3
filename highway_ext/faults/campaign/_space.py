"""Numbers every fault that one site can take on one image."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._sites.sites import IN_CHAIN, Kind, Site
from .._table import FAULT, Target


class _Layer(NamedTuple):
    first: int  # the number of its first fault
    target: int
    steps: int  # 0 unless the site is inside a sum
    choices: int  # of bits


class Space:
    """The faults are in order of layer, then of place, then of step, then of the bits taken.

    `chosen` are places in `targets`, `bits` is sorted, and a fault takes `bits_per_fault` of those
    that its layer's format has. With `adjacent` they are neighbours. A fault that sets a whole
    value takes no bits.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        chosen: Sequence[int],
        site: Site,
        bits: Sequence[int],
        bits_per_fault: int,
        adjacent: bool,
    ) -> None:
        # A fault takes `_taken` of the masks, which are in the order of their highest bits.
        length, self._taken = (bits_per_fault, 1) if adjacent else (1, bits_per_fault)
        tops = [top for top in bits if all(top - below in bits for below in range(length))]
        masks = [(1 << length) - 1 << top + 1 - length for top in tops]
        self.site, self._masks = site, np.array(masks, np.uint64).view(np.int64)
        self._layers: list[_Layer] = []
        self.size = 0
        for number in chosen:
            target = targets[number]
            if site in target.shapes:
                steps = target.steps if site in IN_CHAIN else 0
                choices = math.comb(sum(top < target.widths[site] for top in tops), self._taken)
                size = math.prod(target.shapes[site]) * max(steps, 1) * choices
                if size:
                    self._layers.append(_Layer(self.size, number, steps, choices))
                    self.size += size

    @property
    def targets(self) -> list[int]:
        """The chosen targets in which the site has any possible fault."""
        return [layer.target for layer in self._layers]

    def first_of_each_layer(self) -> np.ndarray:
        return np.array([layer.first for layer in self._layers])

    def _masks_of(self, ranks: np.ndarray) -> np.ndarray:
        """Decodes ranks by the combinatorial number system, in which low ranks use low bits."""
        if self._taken == 1:
            return self._masks[ranks]
        masks = np.zeros_like(ranks)
        for left in range(self._taken, 0, -1):
            below = np.array([math.comb(n, left) for n in range(len(self._masks))])
            highest = np.searchsorted(below, ranks, side="right") - 1
            masks |= self._masks[highest]
            ranks = ranks - below[highest]
        return masks

    def faults(self, numbers: np.ndarray, kind: Kind, value: float | None) -> np.ndarray:
        """Returns the FAULT rows with these numbers, each in trial 0 and for all images."""
        firsts, targets, steps, choices = np.array(self._layers, np.int64).T
        layer = np.searchsorted(firsts, numbers, side="right") - 1
        rest, ranks = np.divmod(numbers - firsts[layer], choices[layer])
        table = np.zeros(len(numbers), FAULT)
        table["target"], table["site"], table["kind"] = targets[layer], self.site, kind
        table["image"] = -1
        table["place"], step = np.divmod(rest, np.maximum(steps, 1)[layer])
        table["step"] = np.where(steps[layer] > 0, step, -1)
        table["operand"] = (
            self._masks_of(ranks) if value is None else np.array(value, np.float64).view(np.int64)
        )
        return table
