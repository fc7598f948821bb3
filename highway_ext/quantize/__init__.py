"""From a float model to an int8 one.

`_recording` runs the model on real data and gives a graph for each region, and `_running` checks
the graphs against the Python. `_planning` groups their nodes into 8-bit steps, by the `rules`.
`_calibration`, `_gains` and `_encodings` give the steps their scales. `_effects` and `_search`
choose what stays float. `_wiring` writes the programs, and `_assembly` puts them and the layers
into the model. The plan travels in the state dict, so `_loading` only checks the float model
against it, and assembles it again.
"""

from ._functions import load_quantized, quantize_model

__all__ = ["load_quantized", "quantize_model"]
