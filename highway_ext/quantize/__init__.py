"""From a float model to an int8 one.

`_regions` finds the parts of a model that can be traced, and `_faithfulness` checks their graphs on
real data. `_planning` groups layers into 8-bit steps, `_calibration` and `_encodings` give the
steps their scales, and `_wiring` writes the layers and the program into the plan. `_assembly`
builds the modules from the plan. The plan travels in the state dict, so `_loading` only checks the
float model against it, and assembles it again.
"""

from ._functions import load_quantized, quantize_model

__all__ = ["load_quantized", "quantize_model"]
