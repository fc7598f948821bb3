"""Finds the layers that a campaign can aim at."""

import itertools
import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from .._sites.fault import SITES, STORED_SITES
from .._sites.protocol import OffersSites
from .._sites.sites import Site
from ..conv._instrument import uncalled_layers
from ._forward_passes import Passes, When
from ._parameters import stored_names
from ._places import NO_ROWS, Places
from ._structures import copy_of, size_of
from ._subject import Subject
from ._table import Target
from .targets import can_share, has_kind, multiplies, why_no_faults


def default_layers(subject: Subject) -> set[nn.Module]:
    """Returns the layers that multiply by weights, and can take faults."""
    modules = subject.model.modules()
    found = {module for module in modules if multiplies(module) and not why_no_faults(module)}
    plain = {layer for layer in found if has_kind(layer) and not isinstance(layer, OffersSites)}
    # `instrument` has warned about any other that it left as it was.
    return found - (plain - uncalled_layers(subject.model)) if subject.is_instrumented else found


def _holders(model: nn.Module) -> dict[int, list[tuple[str, nn.Module, str]]]:
    """Maps each parameter's id to its holders: their names, themselves, and their names for it."""
    found: dict[int, list[tuple[str, nn.Module, str]]] = {}
    for path, module in model.named_modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                found.setdefault(id(parameter), []).append((path, module, name))
    return found


def _only(places: Places, site: Site) -> Places:
    return replace(places, shapes={site: places.shapes[site]}, dtypes={site: places.dtypes[site]})


def _target(layer: str, when: When, places: Places, **others: Any) -> Target:
    widths = {site: 8 * dtype.itemsize for site, dtype in places.dtypes.items()}
    others |= {"forward": when.forward, "places": replace(places, images=None)}
    return Target(layer, when.call, places.shapes, widths, places.steps, **others)


class _Survey:
    def __init__(self, subject: Subject, layers: Collection[nn.Module]) -> None:
        self._subject = subject
        self._names = {m: name for name, m in subject.model.named_modules() if m in layers}
        self._found: dict[tuple[nn.Module, When, str | None], Target] = {}
        self._images = self._most_passes = 0
        self.unbatched: dict[str, None] = {}

    def run(self, batch: Any) -> None:
        subject, layers, self._images = self._subject, self._names, size_of(batch)
        passes = Passes(
            "Campaign",
            subject.model,
            layers,
            self._note,
            by_pass=() if subject.forward_fn is None else layers,
            read=layers,
            own_kernels=not subject.is_instrumented,
        )
        with passes.installed(), torch.no_grad():
            subject(copy_of(batch))
        self._most_passes = max(self._most_passes, passes.count)

    def targets(self) -> list[Target]:
        found = list(self._found.values())
        return found if self._most_passes > 1 else [replace(t, forward=None) for t in found]

    def _note(self, layer: nn.Module, when: When, places: Places) -> np.ndarray:
        if places.parameter is not None:
            if places.parameter in stored_names(layer):
                self._note_parameter(layer, when, places, places.parameter)
        elif places.images != self._images:
            self.unbatched[self._names[layer]] = None
            for site in Site.WEIGHT, Site.BIAS:
                if site in places.shapes:
                    self._note_parameter(layer, when, _only(places, site), SITES[site])
        else:
            self._note_call(layer, when, places)
        return NO_ROWS

    def _note_parameter(self, layer: nn.Module, when: When, places: Places, name: str) -> None:
        key, is_unbatched = (layer, when, name), places.images != self._images
        if is_unbatched or key not in self._found:
            self._found[key] = _target(
                self._names[layer], when, places, parameter=name, is_unbatched=is_unbatched
            )

    def _note_call(self, layer: nn.Module, when: When, places: Places) -> None:
        """A layer on its own kernels shows its input first, and its output later."""
        known = self._found.get((layer, when, None))
        if known is not None and known.places is not None:
            if places.shapes.keys() <= known.shapes.keys():
                return
            shapes, dtypes = places.shapes | known.shapes, places.dtypes | known.places.dtypes
            places = replace(places, shapes=shapes, dtypes=dtypes)
        self._found[layer, when, None] = _target(self._names[layer], when, places)


def survey(
    subject: Subject, example: Any, others: Iterable[Any] = (), named: Collection[nn.Module] = ()
) -> list[Target]:
    """Returns a Target for every call of a layer that takes faults, in order of execution.

    The layers are the default ones, the `named` ones, and any that share a parameter with those.
    The calls that the batch `example` makes come first. After them come those that only the
    `others` make, which are further batches of the same size.
    """
    layers = default_layers(subject).union(named)
    for holders in _holders(subject.model).values():
        if any(module in layers for _, module, _ in holders):
            layers |= {module for _, module, _ in holders if not why_no_faults(module)}
    if not layers:
        return []
    found = _Survey(subject, layers)
    for batch in itertools.chain([example], others):
        found.run(batch)
    if found.unbatched:
        warnings.warn(
            f"Campaign: {list(found.unbatched)} take only weight and bias faults, since the first "
            "dimension of their input is not the batch",
            stacklevel=2,
        )
    return found.targets()


def lone_targets(subject: Subject, targets: Sequence[Target], pair: Any) -> np.ndarray:
    """Returns whether each target needs a pass of its own: its layer mixes up the batch `pair`."""
    found = _Survey(subject, {subject.model.get_submodule(target.layer) for target in targets})
    found.run(pair)
    in_pair = found.targets()
    calls = {(t.layer, t.forward, t.call): t for t in in_pair if not t.is_stored}
    astray = {target.layer for target in (*targets, *in_pair) if target.is_unbatched}

    def is_lone(target: Target) -> bool:
        if target.is_stored:
            return not astray.isdisjoint((target.layer, *target.tied))
        return calls.get((target.layer, target.forward, target.call)) != target

    return np.array(list(map(is_lone, targets)), bool)


def lasting_targets(model: nn.Module, calls: Sequence[Target], site: Site) -> list[Target]:
    """Returns a Target for each weight, or for each bias, that the calls read.

    One that several layers share is listed once, under the first layer that reads it.
    """
    holders = _holders(model)
    readers: dict[Any, list[Target]] = {}
    for call in calls:
        if site in call.shapes:
            name = call.parameter or SITES[site]
            stored = model.get_submodule(call.layer)._parameters.get(name)
            own = replace(
                call,
                shapes={site: call.shapes[site]},
                widths={site: call.widths[site]},
                parameter=None if name in STORED_SITES else name,
            )
            identity = (call.layer, name) if stored is None else id(stored)
            readers.setdefault(identity, []).append(own)
    found = []
    for identity, own_readers in readers.items():
        first, *others = [each for each in own_readers if each.call is not None] or own_readers
        if all((other.shapes, other.widths) == (first.shapes, first.widths) for other in others):
            sharing = [p for p, m, name in holders.get(identity, ()) if can_share(m, name, site)]
            tied = tuple(path for path in sharing if path != first.layer)
            found.append(replace(first, call=None, forward=None, tied=tied))
        else:  # Each call derives a differently shaped tensor from it, so each is a target.
            found += [first, *others]
    return found
