"""Fault injection in any module and inside the convolution, and campaigns of it."""

from .._core.stored import publish as _publish
from .._sites.fault import Fault
from ._inject import inject
from .campaign import (
    Campaign,
    Mean,
    Rate,
    Rates,
    Replay,
    Results,
    Row,
    merge,
    plot_error_rates,
    sample_size,
)
from .nvbitfi import write_nvbitfi_app
from .protections import add_checksums, detected, restrict_ranges

__all__ = [
    "Campaign",
    "Fault",
    "Mean",
    "Rate",
    "Rates",
    "Replay",
    "Results",
    "Row",
    "add_checksums",
    "detected",
    "inject",
    "merge",
    "plot_error_rates",
    "restrict_ranges",
    "sample_size",
    "write_nvbitfi_app",
]

_publish(globals())
