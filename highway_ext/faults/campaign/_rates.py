"""Counts of outcomes, and the rates of any grouping of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._core.stored import Versioned
from ._header import Header
from ._row_types import METRICS, OUTCOMES, counts_of
from ._statistics import Mean, Rate, mean_of, share_over_trials, wilson
from ._trials import Trials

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
        metric: the `Mean` of the campaign's `metric`. It is None without one.
        clean_metric: the same on the same images, without faults.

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
    metric: Mean | None = None
    clean_metric: Mean | None = None


def _terms(header: Header, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns what each row adds to the sums of its group."""
    found = counts_of(rows)
    if header.plan.per == "dataset":
        found |= {f"{name}_squares": np.square(own, dtype=float) for name, own in found.items()}
    found |= {"trials": np.ones(len(rows)), "harmful_trials": found["harmful"] > 0}
    for name in METRICS if header.has_metric else ():
        found[name], found[f"{name}_trials"] = np.nan_to_num(rows[name]), ~np.isnan(rows[name])
        with np.errstate(over="ignore"):
            found[f"{name}_squares"] = np.square(found[name])
    return found


def _rates(header: Header, sums: dict[str, float], confidence: float | None) -> Rates:
    """Intervals need a `confidence`."""
    trials, images, is_held = (
        int(sums["trials"]),
        header.images_a_trial,
        header.plan.per == "dataset",
    )

    def rate(name: str) -> Rate:
        count, total = int(sums[name]), trials * images
        if confidence is None:
            return Rate(count, total, None, None)
        if not is_held:
            return wilson(count, total, confidence)
        if name == "clean_correct":  # Every trial meets the same images.
            return Rate(count, total, count / total, count / total)
        return share_over_trials(count, sums[f"{name}_squares"], trials, images, confidence)

    def coverage() -> Rate:
        count, total, sample = (int(sums[n]) for n in ("covered", "harmful", "harmful_trials"))
        if confidence is None:
            return Rate(count, total, None, None)
        found = wilson(count * sample / max(total, 1), sample, confidence)
        return replace(found, count=count, total=total)

    def mean(name: str) -> Mean:
        missing = trials * images - int(sums[f"{name}_count"])
        sample = sums[name], sums[f"{name}_squares"], int(sums[f"{name}_trials"])
        return mean_of(*sample, missing, confidence)

    return Rates(
        trials=trials,
        **{name: rate(name) for name in (*OUTCOMES, "harmful")},
        accuracy=rate("correct") if header.has_accuracy else None,
        clean_accuracy=rate("clean_correct") if header.has_accuracy else None,
        detected=rate("detected") if header.has_checksums else None,
        coverage=coverage() if header.has_checksums else None,
        metric=mean("metric") if header.has_metric else None,
        clean_metric=mean("clean_metric") if header.has_metric else None,
    )


def rates_by(
    header: Header, pieces: Iterable[Piece], by: list[str], confidence: float
) -> dict[tuple[Any, ...], Rates]:
    """`by` starts with "site". A group with no trials is left out."""
    plan = header.plan
    known: dict[str, Any] = {"site": plan.sites, "layer": plan.layer_names, "bit": range(64)}
    labels = [known[name] for name in by]
    shape, names = list(map(len, labels)), list(_terms(header, np.zeros(0, header.row_type)))
    groups, sums = np.zeros(0, np.int64), np.zeros((0, len(names)))
    lacking = np.array(plan.samples)
    for trials, span, rows in pieces:
        places = {"site": trials.sites(span)}
        lacking -= np.bincount(places["site"], minlength=len(lacking))
        if len(by) > 1:
            places["layer"], places["bit"] = trials.layers_and_bits(span)
        cells = np.ravel_multi_index([places[name] for name in by], shape)
        earlier, earlier_sums = groups, sums
        groups = np.union1d(earlier, cells)
        owners = np.searchsorted(groups, cells)
        terms = _terms(header, rows)
        sums = np.column_stack([np.bincount(owners, terms[name], len(groups)) for name in names])
        sums[np.searchsorted(groups, earlier)] += earlier_sums

    found = {}
    for group, own in zip(groups, sums.tolist(), strict=True):
        place = np.unravel_index(group, shape)
        key = tuple(each[n] for each, n in zip(labels, place, strict=True))
        level = None if lacking[place[0]] else confidence
        found[key] = _rates(header, dict(zip(names, own, strict=True)), level)
    return found
