"""Injects a campaign's faults, which come as the rows of an array."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from .._sites.fault import SITES, STORED_SITES, Fault, effect_of
from .._sites.sites import Kind, Site
from ._forward_passes import Passes, When
from ._hooks import hooked
from ._inject import sharers
from ._places import NO_ROWS, Places
from ._subject import Subject
from ._table import Target
from .campaign._crashes import Misfit
from .targets import takes_faults


class _Aimed(NamedTuple):
    target: Target
    parameter: str | None  # as this layer names it
    rows: np.ndarray


def _fitting(aimed: _Aimed, places: Places) -> np.ndarray:
    """Returns the rows for this part of a call, if it has the shapes that they were drawn for."""
    target, rows = aimed.target, aimed.rows
    sites = [site for site in target.shapes if places.holds(site, aimed.parameter)]
    if len(sites) < len(target.shapes):
        rows = rows[np.isin(rows["site"], sites)]
    wrong = [site for site in sites if places.shapes.get(site) != target.shapes[site]]
    if wrong and len(rows):
        found, expected = (list(each.shapes.get(wrong[0], ())) for each in (places, target))
        raise Misfit(
            f"Campaign: the {SITES[wrong[0]]} of layer {target.layer!r} has shape {found}, but its "
            f"faults were drawn for {expected}. Where shapes vary, strike weights and biases only, "
            "or leave the layer out with layers=."
        )
    return rows


def _holders_of(model: nn.Module, target: Target) -> dict[nn.Module, str | None]:
    """Maps each layer that the target lies in to its name for the parameter, if it is one."""
    layer = model.get_submodule(target.layer)
    if not target.tied:
        return {layer: target.parameter}
    names = sharers(model, layer, target.parameter or SITES[next(iter(target.shapes))])
    tied = map(model.get_submodule, target.tied)
    return {layer: target.parameter, **{other: names[other] for other in tied}}


def injected(
    subject: Subject, targets: Sequence[Target], table: np.ndarray, images: int
) -> AbstractContextManager[None]:
    """Does what `inject` does, for an array of FAULT rows and a batch of so many images."""
    numbers = np.unique(table["target"])
    order = np.argsort(table["target"], kind="stable")
    starts = np.searchsorted(table["target"][order], numbers)
    parts: dict[nn.Module, list[_Aimed]] = {}
    for number, rows in zip(numbers, np.split(table[order], starts)[1:], strict=True):
        for layer, parameter in _holders_of(subject.model, targets[number]).items():
            parts.setdefault(layer, []).append(_Aimed(targets[number], parameter, rows))

    def aim(layer: nn.Module, when: When, places: Places) -> np.ndarray:
        aimed = (a for a in parts[layer] if when.matches(a.target.forward, a.target.call))
        due = [rows for each in aimed if len(rows := _fitting(each, places))]
        if len(due) > 1:
            joined = np.concatenate(due)
            due = [joined[np.argsort(joined["turn"], kind="stable")]]
        if due and places.images != images and (due[0]["image"] >= 0).any():
            raise Misfit(
                f"Campaign: {layer!r} is not given a row for each of {images} images, so a fault "
                "cannot be kept to one of them. Pass batch_size=1."
            )
        return due[0] if due else NO_ROWS

    return Passes(
        "Campaign",
        subject.model,
        parts,
        aim,
        by_pass=[m for m, own in parts.items() if any(a.target.forward is not None for a in own)],
        read=[m for m, own in parts.items() if any(a.target.call is None for a in own)],
        own_kernels=not subject.is_instrumented,
    ).installed()


def call_with_faults(
    layer: Any, target: Target, table: np.ndarray, /, *args: Any, **kwargs: Any
) -> Any:
    """Calls one layer, including its forward hooks, with these FAULT rows.

    The layer has at most one weight and one bias.
    """
    waiting = [table]

    def source(places: Places) -> np.ndarray:
        return _fitting(_Aimed(target, None, waiting.pop()), places) if waiting else NO_ROWS

    def aim(layer: nn.Module, when: When, places: Places) -> np.ndarray:
        return table[np.isin(table["site"], list(places.shapes))]

    if takes_faults(layer):
        block = hooked(layer, source)
    else:
        block = Passes("Campaign", layer, [layer], aim, own_kernels=True).installed()
    with block:
        return layer(*args, **kwargs)


def fault_of(targets: Sequence[Target], row: np.void) -> Fault:
    """Returns the Fault that a FAULT row stands for."""
    target, site = targets[row["target"]], Site(int(row["site"]))
    shape = target.shapes[site]
    return Fault(
        target.layer,
        SITES[site],
        np.unravel_index(row["place"], shape),
        **effect_of(Kind(int(row["kind"])), int(row["operand"])),
        step=None if row["step"] < 0 else row["step"],
        parameter=None if target.parameter in STORED_SITES else target.parameter,
        image=None if row["image"] < 0 else row["image"],
        call=target.call,
        forward=target.forward,
    )
