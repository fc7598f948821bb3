"""Hand-written CUDA kernels that PyTorch lacks."""

from ._histogram.functions import histogram, match_histograms, prepare_reference
from ._histogram.modules import HistogramLoss, HistogramMatching
from ._histogram.references import Histogram, PreparedReference
from ._loader import native
from .lstm import HighwayLSTM

__all__ = [
    "HighwayLSTM",
    "Histogram",
    "HistogramLoss",
    "HistogramMatching",
    "PreparedReference",
    "histogram",
    "match_histograms",
    "native",
    "prepare_reference",
]
