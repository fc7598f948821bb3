"""Hand-written CUDA kernels that PyTorch lacks."""

from .lstm import HighwayLSTM

__all__ = ["HighwayLSTM"]
