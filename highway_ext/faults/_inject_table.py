"""Injects a campaign's faults, which come as the rows of an array."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._sites.fault import SITES, Fault, effect_of
from .._sites.sites import Kind, Site
from ._forward_passes import Passes, When
from ._hooks import hooked
from ._places import NO_ROWS, Places
from ._table import Target
from .campaign._crashes import Misfit


def _fitting(target: Target, places: Places, table: np.ndarray) -> np.ndarray:
    """Returns the table, if the call has the shapes that the faults were drawn for."""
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
    """Does what `inject` does, for an array of FAULT rows."""
    ordered = table[np.argsort(table["target"], kind="stable")]
    numbers, starts = np.unique(ordered["target"], return_index=True)
    parts: dict[nn.Module, list[tuple[Target, np.ndarray]]] = {}
    for number, rows in zip(numbers, np.split(ordered, starts)[1:], strict=True):
        target = targets[number]
        for name in target.layer, *target.tied:
            parts.setdefault(model.get_submodule(name), []).append((target, rows))

    def aim(layer: nn.Module, when: When, places: Places) -> np.ndarray:
        due = [_fitting(t, places, rows) for t, rows in parts[layer] if t.call in (None, when.call)]
        return np.concatenate(due) if len(due) > 1 else next(iter(due), NO_ROWS)

    return Passes("Campaign", model, parts, aim).installed()


def require_valid(
    model: nn.Module, targets: Sequence[Target], example: Tensor, table: np.ndarray
) -> None:
    """Raises an error unless every fault fits its layer. It runs the model once, without faults."""
    faults: dict[nn.Module, list[Fault]] = {}
    for row in table:
        fault = fault_of(targets, row)
        faults.setdefault(model.get_submodule(targets[row["target"]].layer), []).append(fault)

    def aim(layer: nn.Module, when: When, places: Places) -> np.ndarray:
        places.rows(
            "Campaign", [fault for fault in faults[layer] if fault.call in (None, when.call)]
        )
        return NO_ROWS

    with Passes("Campaign", model, faults, aim).installed():
        model(example)


def call_with_faults(
    layer: Any, target: Target, table: np.ndarray, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls one layer, including its forward hooks, with these FAULT rows."""
    waiting = [table]

    def source(places: Places) -> np.ndarray:
        return _fitting(target, places, waiting.pop()) if waiting else NO_ROWS

    with hooked(layer, source):
        return layer(*args, **kwargs)


def fault_of(targets: Sequence[Target], row: np.void) -> Fault:
    """Returns the Fault that a FAULT row stands for."""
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
