"""Finds the layers that a campaign aims at, and strikes them with tables of faults."""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._sites.fault import SITES, STORED_SITES, Fault, effect_of
from .._sites.hooks import tapping
from .._sites.places import NO_ROWS, Places
from .._sites.sites import Kind, Site
from ._forward_passes import Passes
from ._inject import sharers, takes_faults
from ._table import Target
from .campaign._crashes import Misfit


def survey(model: nn.Module, example: Tensor, others: Iterable[Tensor] = ()) -> list[Target]:
    """Every call of a layer that takes faults, in order of execution, for a batch `example`.

    After them come the calls that only the `others` make, which are batches of the same size.
    """
    names = {module: name for name, module in model.named_modules() if takes_faults(module)}
    targets: dict[tuple[nn.Module, int], Target] = {}
    unbatched: dict[nn.Module, str] = {}

    def note(layer: nn.Module, call: int, places: Places) -> np.ndarray:
        if places.images != len(example):
            unbatched[layer] = names[layer]
        elif (layer, call) not in targets:
            widths = {site: 8 * dtype.itemsize for site, dtype in places.dtypes.items()}
            targets[layer, call] = Target(names[layer], call, places.shapes, widths, places.steps)
        return NO_ROWS

    with Passes("Campaign", model, names, note).installed(), torch.no_grad():
        for images in itertools.chain([example], others):
            model(images.clone())
    if unbatched:
        warnings.warn(
            f"Campaign: {list(unbatched.values())} take no faults, since the first dimension of "
            "their input is not the batch",
            stacklevel=2,
        )
    folded = set(unbatched).union(*(sharers(model, m, s) for m in unbatched for s in STORED_SITES))
    return [
        replace(target, is_also_unbatched=True) if layer in folded else target
        for (layer, _), target in targets.items()
    ]


def lasting_targets(model: nn.Module, calls: Sequence[Target], site: Site) -> list[Target]:
    """Each weight, or each bias, that the calls read, once, under the first layer to read it."""
    name = SITES[site]
    holders: dict[int, list[str]] = {}
    identities = {}
    for path, layer in model.named_modules():
        if takes_faults(layer):
            stored = layer._parameters.get(name)
            identities[path] = id(layer if stored is None else stored)
            holders.setdefault(identities[path], []).append(path)
    readers: dict[int, list[Target]] = {}
    for call in calls:
        if site in call.shapes:
            own = replace(call, shapes={site: call.shapes[site]}, widths={site: call.widths[site]})
            readers.setdefault(identities[call.layer], []).append(own)
    found = []
    for identity, (first, *others) in readers.items():
        if all((other.shapes, other.widths) == (first.shapes, first.widths) for other in others):
            tied = tuple(path for path in holders[identity] if path != first.layer)
            found.append(replace(first, call=None, tied=tied))
        else:  # Each call makes its own from the parameter, and they have no place in common.
            found += [first, *others]
    return found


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
