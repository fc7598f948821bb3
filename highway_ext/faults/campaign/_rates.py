"""Counts of outcomes, and the rates of any grouping of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.stored import Versioned
from ._header import Header
from ._plan import Trials
from ._rows import highest_bits, layer_names
from ._statistics import Rate, wilson
from ._store import CLEAN_CORRECT, CORRECT, DETECTED, FLAG_VALUES, OUTCOMES, outcomes_of

Piece = tuple[Trials, range, np.ndarray]  # a run of trials, with their stored rows


@dataclass(frozen=True)
class Rates(Versioned):
    """The rates of one group of trials. The five outcomes' rates add up to 1.

    Attributes:
        trials: how many the group has.
        non_finite: the output held a NaN or an infinity.
        masked: the output had the clean one's bits.
        critical: the top class changed, or the campaign's `critical` said so.
        tolerable: the output changed in any other way.
        crashed: the model raised an error.
        harmful: crashed, non-finite or critical.
        accuracy: the top class was the label. It is None without labels.
        clean_accuracy: the same on the same images, without faults.
        detected: a checksum raised an alarm. It is None without checksums.
        coverage: the share of the harmful trials that were detected.

    Example:
        >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
        >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
        >>> rates = campaign.run().rates()["weight"]
        >>> rates.masked.total, rates.crashed.count
        (20, 0)
    """

    trials: int
    non_finite: Rate
    masked: Rate
    critical: Rate
    tolerable: Rate
    crashed: Rate
    harmful: Rate
    accuracy: Rate | None
    clean_accuracy: Rate | None
    detected: Rate | None
    coverage: Rate | None


def _rates(header: Header, counts: np.ndarray, confidence: float | None) -> Rates:
    """`counts` has an item for each value of a row's flags. Intervals need a `confidence`."""

    def rate(which: np.ndarray, among: np.ndarray | bool = True) -> Rate:
        count, total = int(counts @ (which & among)), int((counts * among).sum())
        if confidence is None:
            return Rate(count, total, None, None)
        return wilson(count, total, confidence)

    flags = np.arange(FLAG_VALUES)
    classes = {name: outcomes_of(flags) == number for number, name in enumerate(OUTCOMES)}
    harmful = classes["crashed"] | classes["non_finite"] | classes["critical"]
    detected = flags & DETECTED > 0
    return Rates(
        trials=int(counts.sum()),
        **{name: rate(which) for name, which in classes.items()},
        harmful=rate(harmful),
        accuracy=rate(flags & CORRECT > 0) if header.has_labels else None,
        clean_accuracy=rate(flags & CLEAN_CORRECT > 0) if header.has_labels else None,
        detected=rate(detected) if header.has_checksums else None,
        coverage=rate(detected, harmful) if header.has_checksums else None,
    )


def rates_by(
    header: Header, pieces: Iterable[Piece], by: list[str], confidence: float
) -> dict[tuple[Any, ...], Rates]:
    """`by` starts with "site". A group with no trials is left out."""
    layers, layer_of = layer_names(header.plan)
    labels: list[Any] = [
        {"site": header.plan.sites, "layer": layers, "bit": range(64)}[name] for name in by
    ]
    shape = [*map(len, labels), FLAG_VALUES]
    cells, counts = np.zeros(0, np.int64), np.zeros(0, np.int64)
    lacking = dict(zip(header.plan.sites, header.plan.samples, strict=True))
    for trials, span, rows in pieces:
        lacking[trials.site] -= len(rows)
        places: dict[str, Any] = {"site": trials.number}
        if len(by) > 1:
            faults = trials.faults(span)
            places |= {"layer": layer_of[faults["target"]], "bit": highest_bits(faults["operand"])}
        new = np.ravel_multi_index([*(places[name] for name in by), rows["flags"]], shape)
        new, new_counts = np.unique(new, return_counts=True)
        known, known_counts = cells, counts
        cells = np.union1d(known, new)
        counts = np.zeros_like(cells)
        counts[np.searchsorted(cells, known)] = known_counts
        counts[np.searchsorted(cells, new)] += new_counts

    groups, owners = np.unique(cells // FLAG_VALUES, return_inverse=True)
    table = np.zeros((len(groups), FLAG_VALUES), np.int64)
    table[owners, cells % FLAG_VALUES] = counts
    found = {}
    for group, own in zip(groups, table, strict=True):
        key = tuple(
            names[n] for names, n in zip(labels, np.unravel_index(group, shape[:-1]), strict=True)
        )
        found[key] = _rates(header, own, None if lacking[key[0]] else confidence)
    return found
