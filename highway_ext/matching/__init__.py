"""Histograms, and matching one tensor's to another's."""

from . import _channels  # noqa: F401  (it wraps two functions of `native`)
from ._functions import histogram, match_histograms, prepare_reference
from ._modules import HistogramLoss, HistogramMatching
from ._references import Histogram, PreparedReference

__all__ = [
    "Histogram",
    "HistogramLoss",
    "HistogramMatching",
    "PreparedReference",
    "histogram",
    "match_histograms",
    "prepare_reference",
]
