"""Convolution of 8-bit integers, and the layers that go with it."""

from ._functions import int8_conv2d, quantized_conv2d
from ._module import Int8Conv2d

__all__ = ["Int8Conv2d", "int8_conv2d", "quantized_conv2d"]
