"""Fault injection inside the convolution, and campaigns of it."""

from .._core.stored import publish as _publish
from .._sites.fault import Fault
from ._inject import inject
from .campaign import Campaign, Rate, Rates, Replay, Results, Row, merge, sample_size
from .nvbitfi import write_nvbitfi_app
from .protections import add_checksums, detected, restrict_ranges

__all__ = [
    "Campaign",
    "Fault",
    "Rate",
    "Rates",
    "Replay",
    "Results",
    "Row",
    "add_checksums",
    "detected",
    "inject",
    "merge",
    "restrict_ranges",
    "sample_size",
    "write_nvbitfi_app",
]

_publish(globals())
