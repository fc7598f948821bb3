"""Finds the layers that a campaign can aim at."""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from .._sites.fault import SITES, STORED_SITES
from .._sites.sites import Site
from ._forward_passes import Passes, When
from ._inject import sharers
from ._places import NO_ROWS, Places
from ._table import Target
from .targets import takes_faults


def survey(model: nn.Module, example: Tensor, others: Iterable[Tensor] = ()) -> list[Target]:
    """Returns a Target for every call of a layer that takes faults, in order of execution.

    The calls that the batch `example` makes come first. After them come those that only the
    `others` make, which are further batches of the same size.
    """
    names = {module: name for name, module in model.named_modules() if takes_faults(module)}
    targets: dict[tuple[nn.Module, int], Target] = {}
    unbatched: dict[nn.Module, str] = {}

    def note(layer: nn.Module, when: When, places: Places) -> np.ndarray:
        call = when.call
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
    """Returns a Target for each weight, or for each bias, that the calls read.

    One that several layers share is listed once, under the first layer that reads it.
    """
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
        else:  # Each call derives a differently shaped tensor from it, so each is a target.
            found += [first, *others]
    return found
