"""Hand-written CUDA kernels that PyTorch lacks."""

from typing import TYPE_CHECKING

from . import jit
from ._core.locations import cmake_prefix_path, include_paths, library_paths
from ._core.locations import is_built as _is_built

if TYPE_CHECKING or _is_built():
    from . import faults, stored
    from ._core.loader import native
    from ._core.stored import publish as _publish
    from .conv import (
        InstrumentableConv2d,
        InstrumentableLinear,
        conv2d,
        conv_backward_input,
        conv_backward_weight,
        instrument,
    )
    from .int8 import Int8Conv2d, int8_conv2d, quantized_conv2d
    from .matching import (
        Histogram,
        HistogramLoss,
        HistogramMatching,
        PreparedReference,
        histogram,
        match_histograms,
        prepare_reference,
    )
    from .quantize import load_quantized, quantize_model
    from .rnn import GRU, LSTM, HighwayLSTM, accelerate_rnns, restore_rnns
else:  # In a checkout that has not been built, only the JIT works.

    def __getattr__(name: str) -> None:
        if name in __all__:
            from ._core.loader import native  # noqa: F401  (it says how to build)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "GRU",
    "LSTM",
    "HighwayLSTM",
    "Histogram",
    "HistogramLoss",
    "HistogramMatching",
    "InstrumentableConv2d",
    "InstrumentableLinear",
    "Int8Conv2d",
    "PreparedReference",
    "accelerate_rnns",
    "cmake_prefix_path",
    "conv2d",
    "conv_backward_input",
    "conv_backward_weight",
    "faults",
    "histogram",
    "include_paths",
    "instrument",
    "int8_conv2d",
    "jit",
    "library_paths",
    "load_quantized",
    "match_histograms",
    "native",
    "prepare_reference",
    "quantize_model",
    "quantized_conv2d",
    "restore_rnns",
    "stored",
]

if _is_built():
    _publish(globals())
