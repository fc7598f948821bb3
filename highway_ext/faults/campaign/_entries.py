"""An entry of the user's list of faults, and how a results file holds it."""

from typing import Any

from ..._sites.fault import Fault, effect_of, operand_of
from ..._sites.sites import Kind

Entry = tuple[Fault, ...]  # They strike together.

MIXED = "mixed"  # the site of an entry whose faults have several
_AS_THEY_ARE = "layer", "site", "parameter", "call", "forward"


def site_of(entry: Entry) -> str:
    return entry[0].site if all(fault.site == entry[0].site for fault in entry) else MIXED


def _stored(place: Any) -> Any:
    return [place.start, place.stop, place.step] if isinstance(place, slice) else place


def _restored(place: Any) -> Any:
    return slice(*place) if isinstance(place, list) else place


def to_json(entry: Entry) -> list[list[Any]]:
    return [
        [
            fault.kind,
            operand_of(fault),
            list(map(_stored, fault.index)),
            _stored(fault.step),
            *(getattr(fault, name) for name in _AS_THEY_ARE),
        ]
        for fault in entry
    ]


def from_json(stored: list[list[Any]]) -> Entry:
    return tuple(
        Fault(
            index=list(map(_restored, index)),
            step=_restored(step),
            **effect_of(Kind[kind.upper()], operand),
            **dict(zip(_AS_THEY_ARE, others, strict=True)),
        )
        for kind, operand, index, step, *others in stored
    )
