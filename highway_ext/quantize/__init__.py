"""From a float model to an int8 one.

`regions` finds the parts of a model that `tracing` can turn into graphs, in which `operations`
recognises layers. `faithfulness` checks them on real data. `planning` groups layers into 8-bit
steps, `calibration` and `encodings` give the steps their scales, and `assembly` builds the new
modules. The plan travels in the state dict, so loading needs only the first and the last of these.
"""

from ._functions import load_quantized, quantize_model

__all__ = ["load_quantized", "quantize_model"]
