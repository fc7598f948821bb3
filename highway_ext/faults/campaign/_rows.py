"""A trial and its outcome: one as an object, or many as columns."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._core.stored import Versioned
from ..._sites.fault import Fault
from ..._sites.sites import Site
from .._inject_table import fault_of
from ._header import Header
from ._plan import Plan, Trials
from ._store import CLEAN_CORRECT, CORRECT, DETECTED, OUTCOMES, outcomes_of

_FEWEST_DIMENSIONS = 4  # of an index, in a table


@dataclass(frozen=True)
class Row(Versioned):
    """One trial: `faults` struck together while the model ran on `inputs[image]`.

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

    Example:
        >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
        >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
        >>> row = campaign.run()[7]
        >>> row.number, row.site, len(row.faults)
        (7, 'weight', 1)
    """

    number: int
    site: str
    image: int
    faults: tuple[Fault, ...]
    outcome: str
    top: int | None
    clean_top: int | None
    correct: bool | None
    detected: bool | None


def row_of(
    plan: Plan,
    trials: Trials,
    trial: int,
    image: int,
    faults: np.ndarray,
    stored: Any,
    has_labels: bool,
    has_checksums: bool,
) -> Row:
    flags, top, clean_top = stored.item()
    return Row(
        number=trials.first_row + trial,
        site=trials.site,
        image=int(image),
        faults=tuple(fault_of(plan.all_targets, fault) for fault in faults),
        outcome=OUTCOMES[outcomes_of(flags)],
        top=None if top < 0 else top,
        clean_top=None if clean_top < 0 else clean_top,
        correct=bool(flags & CORRECT) if has_labels else None,
        detected=bool(flags & DETECTED) if has_checksums else None,
    )


def layer_names(plan: Plan) -> tuple[list[str], np.ndarray]:
    """Returns each layer's name once, and each target's place among those names."""
    names = {name: n for n, name in enumerate(dict.fromkeys(t.layer for t in plan.all_targets))}
    return list(names), np.array([names[target.layer] for target in plan.all_targets])


def highest_bits(masks: np.ndarray) -> np.ndarray:
    powers = np.uint64(1) << np.arange(64, dtype=np.uint64)
    return np.searchsorted(powers, masks.astype(np.uint64), side="right") - 1


def categories(header: Header) -> dict[str, list[str]]:
    """Returns the values of each column of text. `columns` gives indices into these lists."""
    plan, left_out = header.plan, header.scope.left_out if header.scope else ()
    names = {"site": plan.sites, "kind": [plan.kind], "outcome": list(OUTCOMES)}
    return names | {"layer": layer_names(plan)[0], "left_out": [" ".join(left_out) or "nothing"]}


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
    calls = np.array([-1 if target.call is None else target.call for target in plan.all_targets])
    found = {
        "layer": layer_names(plan)[1][targets],
        "call": np.ma.masked_less(calls[targets], 0),
        **dict(reversed(index.items())),
        "step": np.ma.masked_less(faults["step"].astype(np.int64), 0),
    }
    if plan.value is not None:
        return found | {"value": np.full(len(faults), float.fromhex(plan.value))}
    found["bit"] = highest_bits(faults["operand"])
    if plan.bits_per_fault > 1:
        found["mask"] = faults["operand"].astype(np.uint64)
    return found


def columns(header: Header, trials: Trials, span: range, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the table of these trials. A masked item stands for an empty cell."""
    plan, flags = header.plan, rows["flags"]
    found = {
        "row": trials.first_row + np.arange(span.start, span.stop),
        "site": np.full(len(span), trials.number),
        "image": trials.images(span),
        "kind": np.zeros(len(span), np.int64),
    }
    if plan.bit_error_rate is None:
        found |= _fault_columns(plan, Site[trials.site.upper()], trials.faults(span))
    else:
        found["faults"] = trials.fault_counts(span)
    found["outcome"] = outcomes_of(flags)
    for name in "top", "clean_top":
        found[name] = np.ma.masked_less(rows[name].astype(np.int64), 0)
    if header.has_labels:
        found["correct"], found["clean_correct"] = flags & CORRECT > 0, flags & CLEAN_CORRECT > 0
    if header.has_checksums:
        found["detected"] = flags & DETECTED > 0
    if header.scope is not None:
        found["parameter_share"] = np.full(len(span), header.scope.share)
    return found
