"""Finds the layers that a campaign aims at, and strikes them with tables of faults."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._conv.faults import SITES, Fault, effect_of
from .._conv.places import NO_ROWS, Places
from .._conv.sites import Kind, Site
from .._conv.taps import tapping
from ._inject import takes_faults
from ._passes import Passes
from ._table import Target


def survey(model: nn.Module, example: Tensor) -> list[Target]:
    """Every call of a layer that takes faults, in order of execution, for a batch `example`."""
    names = {module: name for name, module in model.named_modules() if takes_faults(module)}
    targets, unbatched = [], []

    def note(layer: nn.Module, call: int, places: Places) -> np.ndarray:
        if places.images == len(example):
            widths = {site: 8 * dtype.itemsize for site, dtype in places.dtypes.items()}
            targets.append(Target(names[layer], call, places.shapes, widths, places.steps))
        else:
            unbatched.append(names[layer])
        return NO_ROWS

    with Passes("Campaign", model, names, note).installed(), torch.no_grad():
        model(example.clone())
    if unbatched:
        warnings.warn(
            f"Campaign: {list(dict.fromkeys(unbatched))} take no faults, since the first dimension "
            "of their input is not the batch",
            stacklevel=2,
        )
    return targets


def _fitting(target: Target, places: Places, table: np.ndarray) -> np.ndarray:
    if places.shapes != target.shapes:
        found, expected = (list(each.shapes[Site.INPUT]) for each in (places, target))
        raise ValueError(
            f"Campaign: layer {target.layer!r} has an input of shape {found}, but its faults were "
            f"drawn for {expected}"
        )
    return table


def injected(
    model: nn.Module, targets: Sequence[Target], table: np.ndarray
) -> AbstractContextManager[None]:
    """`inject`, for an array of FAULT rows."""
    ordered = table[np.argsort(table["target"], kind="stable")]
    numbers, starts = np.unique(ordered["target"], return_index=True)
    parts = {
        (model.get_submodule(targets[n].layer), targets[n].call): (targets[n], rows)
        for n, rows in zip(numbers, np.split(ordered, starts)[1:], strict=True)
    }

    def aim(layer: nn.Module, call: int, places: Places) -> np.ndarray:
        part = parts.get((layer, call))
        return NO_ROWS if part is None else _fitting(part[0], places, part[1])

    return Passes("Campaign", model, {layer for layer, _ in parts}, aim).installed()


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
