"""The fused highway LSTM."""

from ._module import HighwayLSTM

__all__ = ["HighwayLSTM"]
