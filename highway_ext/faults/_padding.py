"""Remembers how a layer has padded its input before it offers a call.

A fault's index lies in the layer's own input, and the fault also reaches any copy of that value in
the border. So a target corrupts that input, and pads it again.
"""

from typing import NamedTuple

from torch import Tensor

from .._sites.protocol import Pad

_ATTRIBUTE = "_highway_ext_padding"


class Padding(NamedTuple):
    input: Tensor
    pad: Pad


def remember_padding(padded: Tensor, padding: Padding) -> None:
    setattr(padded, _ATTRIBUTE, padding)


def padding_of(operand: Tensor) -> Padding | None:
    """Returns how the layer made this operand from its input, or None if it did not pad it."""
    return getattr(operand, _ATTRIBUTE, None)
