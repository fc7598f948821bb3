"""Injects a campaign's faults, which come as the rows of an array."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._sites.fault import SITES, Fault, effect_of
from .._sites.hooks import tapping
from .._sites.places import NO_ROWS, Places
from .._sites.sites import Kind, Site
from ._forward_passes import Passes
from ._table import Target
from .campaign._crashes import Misfit


def _fitting(target: Target, places: Places, table: np.ndarray) -> np.ndarray:
    if not target.shapes.items() <= places.shapes.items():
        site = Site.INPUT if Site.INPUT in target.shapes else next(iter(target.shapes))
        found, expected = (list(each.shapes.get(site, ())) for each in (places, target))
        raise Misfit(
            f"Campaign: the {SITES[site]} of layer {target.layer!r} has shape {found}, but its "
            f"faults were drawn for {expected}"
        )
    return table


def injected(
    model: nn.Module, targets: Sequence[Target], table: np.ndarray
) -> AbstractContextManager[None]:
    """`inject`, for an array of FAULT rows."""
    ordered = table[np.argsort(table["target"], kind="stable")]
    numbers, starts = np.unique(ordered["target"], return_index=True)
    parts: dict[nn.Module, list[tuple[Target, np.ndarray]]] = {}
    for number, rows in zip(numbers, np.split(ordered, starts)[1:], strict=True):
        target = targets[number]
        for name in target.layer, *target.tied:
            parts.setdefault(model.get_submodule(name), []).append((target, rows))

    def aim(layer: nn.Module, call: int, places: Places) -> np.ndarray:
        due = [_fitting(t, places, rows) for t, rows in parts[layer] if t.call in (None, call)]
        return np.concatenate(due) if len(due) > 1 else next(iter(due), NO_ROWS)

    return Passes("Campaign", model, parts, aim).installed()


def require_valid(
    model: nn.Module, targets: Sequence[Target], example: Tensor, table: np.ndarray
) -> None:
    """Has each layer check its faults, in a pass in which none strikes."""
    faults: dict[nn.Module, list[Fault]] = {}
    for row in table:
        fault = fault_of(targets, row)
        faults.setdefault(model.get_submodule(targets[row["target"]].layer), []).append(fault)

    def aim(layer: nn.Module, call: int, places: Places) -> np.ndarray:
        places.rows("Campaign", [fault for fault in faults[layer] if fault.call in (None, call)])
        return NO_ROWS

    with Passes("Campaign", model, faults, aim).installed():
        model(example)


def call_with_faults(
    layer: Any, target: Target, table: np.ndarray, /, *args: Any, **kwargs: Any
) -> Any:
    """One call of one layer, hooks and all, with these FAULT rows."""
    waiting = [table]

    def source(places: Places) -> np.ndarray:
        return _fitting(target, places, waiting.pop()) if waiting else NO_ROWS

    with tapping(layer, source):
        return layer(*args, **kwargs)


def fault_of(targets: Sequence[Target], row: np.void) -> Fault:
    """The Fault that a FAULT row stands for."""
    target, site = targets[row["target"]], Site(int(row["site"]))
    return Fault(
        target.layer,
        SITES[site],
        np.unravel_index(row["place"], target.shapes[site]),
        **effect_of(Kind(int(row["kind"])), int(row["operand"])),
        step=None if row["step"] < 0 else row["step"],
        image=None if row["image"] < 0 else row["image"],
        call=target.call,
    )
