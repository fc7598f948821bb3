"""Campaigns: from a plan of trials, through a runner and a file, to rates."""

from ._campaign import Campaign, Replay
from ._curve import plot_error_rates
from ._merge import merge
from ._rates import Rates
from ._results import Results
from ._rows import Row
from ._statistics import Mean, Rate, sample_size

__all__ = [
    "Campaign",
    "Mean",
    "Rate",
    "Rates",
    "Replay",
    "Results",
    "Row",
    "merge",
    "plot_error_rates",
    "sample_size",
]
