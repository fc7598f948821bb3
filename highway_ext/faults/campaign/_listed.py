"""A campaign of the user's own faults: its plan, and the FAULT rows that each entry stands for."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from ..._sites.fault import SITES, STORED_SITES, Fault, listed
from ..._sites.sites import Site
from .._inject import located
from .._places import MOST_IN_A_SLICE, joined_rows
from .._survey import lasting_targets
from .._table import FAULT, Target
from ._entries import MIXED, Entry, site_of, to_json
from ._options import check
from ._plan import Plan


def checked_entries(faults: Any) -> list[Entry]:
    if not isinstance(faults, Iterable) or isinstance(faults, (str, bytes)):
        faults = listed(check, faults)
    entries = [tuple(listed(check, entry)) for entry in faults]
    if not entries or not all(entries):
        name = f"faults[{entries.index(())}]" if entries else "faults"
        raise ValueError(check.complaint(name, [], "at least one Fault"))
    for fault in (fault for entry in entries for fault in entry):
        if fault.image is not None:
            expected = "None, since each entry of faults meets every input,"
            raise ValueError(f"{check.complaint('image', fault.image, expected)}, in {fault!r}")
    return entries


class Listed:
    """Finds each fault's layer. Once it has a plan, it turns entries into FAULT rows."""

    def __init__(self, model: nn.Module, entries: list[Entry]) -> None:
        self._model, self._entries = model, entries
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._first_names = {module: name for name, module in model.named_modules()}
        self._located: dict[tuple[Any, ...], tuple[str, str | None]] = {}
        self.layers = {self._modules[self._locate(f)[0]] for entry in entries for f in entry}
        self._surveyed: list[Target] = []
        self._targets: list[Target] = []  # those, and then the weights and biases
        self._aims: dict[tuple[Any, ...], list[int]] = {}
        self.most_rows = 0  # of any entry
        self.has_single_values = False  # whether each entry strikes just one

    def plan(self, targets: list[Target], images: int, per: str, confidence: float) -> Plan:
        """Checks every fault against the calls that the model makes."""
        self._surveyed, self._targets, self._aims = targets, list(targets), {}
        most_values, self.most_rows = map(max, zip(*map(self._count, self._entries), strict=True))
        self.has_single_values = most_values == 1
        if self.most_rows > MOST_IN_A_SLICE:
            name = "the number of values that an entry of faults strikes one by one"
            raise ValueError(check.complaint(name, self.most_rows, "at most 2^24"))
        labels = list(map(site_of, self._entries))
        sites = [site for site in (*SITES, MIXED) if site in labels]
        return Plan(
            targets=targets,
            images=images,
            seed=0,
            sites=sites,
            layers=sorted({n for aims in self._aims.values() for n in aims if n < len(targets)}),
            kind="flip",
            value=None,
            bits=[],
            bits_per_fault=0,
            bit_error_rate=None,
            confidence=confidence,
            samples=[labels.count(site) * (images if per == "image" else 1) for site in sites],
            lasting=self._targets[len(targets) :],
            per=per,
            listed=list(map(to_json, self._entries)),
        )

    def rows(self, entries: Sequence[int]) -> np.ndarray:
        """Returns FAULT rows in order of `trial`, which is a place in `entries`."""
        of_entry = functools.cache(self._rows_of)
        parts = list(map(of_entry, entries))
        table = joined_rows(parts, FAULT)
        table["trial"] = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        return table

    def _rows_of(self, entry: int) -> np.ndarray:
        parts = []
        for turn, fault in enumerate(self._entries[entry]):
            for number in self._aim(fault):
                places: Any = self._targets[number].places
                parts.append(joined_rows([places.rows("Campaign", [fault])], FAULT))
                parts[-1]["target"], parts[-1]["turn"] = number, turn
        return joined_rows(parts, FAULT)

    def _locate(self, fault: Fault) -> tuple[str, str | None]:
        if (key := (fault.layer, fault.site, fault.parameter)) not in self._located:
            name, parameter = located(check, fault, self._modules)
            self._located[key] = self._first_names[self._modules[name]], parameter
        return self._located[key]

    def _count(self, entry: Entry) -> tuple[int, int]:
        """Returns how many values the entry strikes, and how many rows it has."""
        aims: Any = [(self._targets[n].places, fault) for fault in entry for n in self._aim(fault)]
        counts = [places.count("Campaign", fault) for places, fault in aims]
        return sum(values for values, _ in counts), sum(rows for _, rows in counts)

    def _aim(self, fault: Fault) -> list[int]:
        """Returns the places of the fault's targets. It adds those of weights and biases."""
        if (key := (*self._locate(fault), fault.site, fault.call, fault.forward)) not in self._aims:
            self._aims[key] = self._find(fault, *self._locate(fault))
        return self._aims[key]

    def _find(self, fault: Fault, layer: str, parameter: str | None) -> list[int]:
        site = Site[fault.site.upper()]
        calls = {
            number: target
            for number, target in enumerate(self._surveyed)
            if target.layer == layer
            and site in target.shapes
            and (parameter is None or (target.parameter or fault.site) == parameter)
            and fault.call in (None, target.call)
            and fault.forward in (None, target.forward or 0)
        }
        if not calls:
            raise ValueError(
                f"Campaign: {fault!r} would never strike, since no forward pass makes that call of "
                "the layer on a batch, or the call has no such site"
            )
        if fault.site not in STORED_SITES or fault.call is not None:
            return list(calls)
        first, known = len(self._targets), list(calls.values())
        forward = known[0].forward if fault.forward is not None else None
        for target in lasting_targets(self._model, known, site):
            self._targets.append(
                replace(target, forward=forward) if target.call is None else target
            )
        return list(range(first, len(self._targets)))
