"""The instrumentable convolution, and the gradients of any convolution."""

from ._functions import conv2d
from ._gradients import conv_backward_input, conv_backward_weight
from ._instrument import instrument
from ._linear import InstrumentableLinear
from ._module import InstrumentableConv2d

__all__ = [
    "InstrumentableConv2d",
    "InstrumentableLinear",
    "conv2d",
    "conv_backward_input",
    "conv_backward_weight",
    "instrument",
]
