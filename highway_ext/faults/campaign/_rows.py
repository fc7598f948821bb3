"""A trial and its outcome: one as an object, or many as columns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._core.stored import Versioned
from ..._sites.fault import Fault
from ..._sites.sites import Site
from ._header import Header
from ._plan import Plan
from ._row_types import METRICS, OUTCOMES, counts_of, outcomes_of
from ._trials import DrawnTrials, ListedTrials, Trials, highest_bits

_FEWEST_DIMENSIONS = 4  # of an index, in a table


@dataclass(frozen=True)
class Row(Versioned):
    """One trial: `faults` struck together while the model ran on `inputs[image]`.

    With `per="dataset"` it ran on every input. Then `image`, `top`, `clean_top` and `correct` are
    None, `outcome` is the worst on any input, and `detected` says whether any raised an alarm.

    Attributes:
        number: its place in the whole campaign.
        site: the site of its faults.
        image: the index of its input.
        faults: the `Fault`s, which `inject` takes as they are.
        outcome: "crashed", "non_finite", "masked", "critical" or "tolerable".
        top: the top class, or None unless the output is finite and has just one.
        clean_top: the same without faults.
        correct: whether `top` is the label, or None without labels.
        detected: whether a checksum raised an alarm, or None without checksums.
        metric: what the campaign's `metric` gave, or its mean over the inputs. It is None unless
            there was a finite number.
        clean_metric: the same without faults.
        accuracy: with `per="dataset"` and labels, the share of inputs whose top class was right.
        outcomes: with `per="dataset"`, the number of inputs that had each outcome.

    Example:
        >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
        >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
        >>> row = campaign.run()[7]
        >>> row.number, row.site, len(row.faults)
        (7, 'weight', 1)
    """

    number: int
    site: str
    image: int | None
    faults: tuple[Fault, ...]
    outcome: str
    top: int | None
    clean_top: int | None
    correct: bool | None
    detected: bool | None
    metric: float | None = None
    clean_metric: float | None = None
    accuracy: float | None = None
    outcomes: dict[str, int] | None = field(default=None, hash=False)


def rows_of(
    plan: Plan,
    trials: Trials,
    span: range,
    stored: np.ndarray,
    has_accuracy: bool,
    has_checksums: bool,
) -> Iterator[Row]:
    counts = {name: own.tolist() for name, own in counts_of(stored).items()}
    about = trials.sites(span), trials.images(span), trials.described(span), outcomes_of(stored)
    metrics = [name for name in METRICS if name in (stored.dtype.names or ())]
    for n, (site, image, faults, outcome) in enumerate(zip(*about, strict=True)):
        own: dict[str, Any] = dict.fromkeys(["image", "top", "clean_top", "correct"])
        if plan.per == "dataset":
            own["accuracy"] = counts["correct"][n] / plan.images if has_accuracy else None
            own["outcomes"] = {name: counts[name][n] for name in OUTCOMES}
        else:
            own["image"], own["correct"] = (
                int(image),
                counts["correct"][n] if has_accuracy else None,
            )
            own |= {k: top for k in ("top", "clean_top") if (top := int(stored[k][n])) >= 0}
        own |= {k: value for k in metrics if not math.isnan(value := float(stored[k][n]))}
        yield Row(
            number=trials.first_row + span[n],
            site=plan.sites[site],
            faults=faults,
            outcome=OUTCOMES[outcome],
            detected=bool(counts["detected"][n]) if has_checksums else None,
            **own,
        )


def _parameters(plan: Plan) -> list[str]:
    """Names the parameters of layers that have several. The first name stands for no such one."""
    struck = (plan.all_targets[number].parameter or "" for number in plan.struck)
    return list(dict.fromkeys(["", *struck]))


def categories(header: Header) -> dict[str, list[str]]:
    """Returns the values of each column of text. `columns` gives indices into these lists."""
    plan, left_out = header.plan, header.scope.left_out if header.scope else ()
    return {
        "site": plan.sites,
        "kind": [plan.kind],
        "outcome": list(OUTCOMES),
        "layer": plan.layer_names,
        "parameter": _parameters(plan),
        "left_out": [" ".join(left_out) or "nothing"],
    }


def _fault_columns(plan: Plan, site: Site, faults: np.ndarray) -> dict[str, np.ndarray]:
    longest = max(len(shape) for target in plan.all_targets for shape in target.shapes.values())
    shapes = np.zeros((len(plan.all_targets), max(longest, _FEWEST_DIMENSIONS)), np.int64)
    for shape, target in zip(shapes, plan.all_targets, strict=True):
        own = target.shapes.get(site, ())
        shape[: len(own)] = own
    targets, rest, index = faults["target"], faults["place"], {}
    for dimension in reversed(range(shapes.shape[1])):
        sizes = shapes[targets, dimension]
        rest, place = np.divmod(rest, np.maximum(sizes, 1))
        index[f"index_{dimension}"] = np.ma.masked_where(sizes == 0, place)

    def of_target(name: str) -> np.ndarray:
        values = (getattr(target, name) for target in plan.all_targets)
        return np.ma.masked_less(np.array([-1 if v is None else v for v in values])[targets], 0)

    found = {"layer": plan.layer_of_target[targets]}
    if len(names := _parameters(plan)) > 1:
        places = {name: number for number, name in enumerate(names)}
        found["parameter"] = np.array([places.get(t.parameter or "", 0) for t in plan.all_targets])[
            targets
        ]
    if any(target.forward is not None for target in plan.targets):
        found["forward"] = of_target("forward")
    found |= {"call": of_target("call"), **dict(reversed(index.items()))}
    found["step"] = np.ma.masked_less(faults["step"].astype(np.int64), 0)
    if plan.value is not None:
        return found | {"value": np.full(len(faults), float.fromhex(plan.value))}
    if plan.kind == "random":
        return found | {"seed": faults["operand"]}
    found["bit"] = highest_bits(faults["operand"])
    if plan.bits_per_fault > 1:
        found["mask"] = faults["operand"].astype(np.uint64)
    return found


def _trial_columns(plan: Plan, trials: Trials, span: range) -> dict[str, np.ndarray]:
    if isinstance(trials, ListedTrials):
        groups = dict(zip(plan.groupings, trials.layers_and_bits(span), strict=False))
        return {"entry": trials.entries(span), **groups, "faults": trials.fault_counts(span)}
    assert isinstance(trials, DrawnTrials)
    found = {"kind": np.zeros(len(span), np.int64)}
    if plan.bit_error_rate is None:
        return found | _fault_columns(plan, Site[trials.site.upper()], trials.faults(span))
    return found | {"faults": trials.fault_counts(span)}


def columns(header: Header, trials: Trials, span: range, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the table of these trials. A masked item stands for an empty cell."""
    plan, counts = header.plan, counts_of(rows)
    found = {"row": trials.first_row + np.arange(span.start, span.stop), "site": trials.sites(span)}
    if plan.per == "image":
        found["image"] = trials.images(span)
    found |= _trial_columns(plan, trials, span) | {"outcome": outcomes_of(rows)}
    if plan.per == "image":
        found |= {n: np.ma.masked_less(rows[n].astype(np.int64), 0) for n in ("top", "clean_top")}
        labelled = {name: counts[name] for name in ("correct", "clean_correct")}
    else:
        found |= {name: counts[name] for name in OUTCOMES}
        labelled = {
            "accuracy": counts["correct"] / plan.images,
            "clean_accuracy": counts["clean_correct"] / plan.images,
        }
    if header.has_accuracy:
        found |= labelled
    if header.has_metric:
        found |= {name: rows[name] for name in METRICS}
    if header.has_checksums:
        found["detected"] = counts["detected"]
    if header.scope is not None:
        found["parameter_share"] = np.full(len(span), header.scope.share)
    return found
