"""Recurrent layers: the fused highway LSTM, and subclasses of nn.LSTM and nn.GRU."""

from ._accelerate import accelerate_rnns, restore_rnns
from ._module import HighwayLSTM
from ._standard import GRU, LSTM

__all__ = ["GRU", "LSTM", "HighwayLSTM", "accelerate_rnns", "restore_rnns"]
