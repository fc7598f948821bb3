"""Padding of the height and the width with zeros."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import has_torch_function

from ..._core.stored import stored_as
from ...int8 import _layers
from .._layers import Layer
from ._rule import Operation, Rule, require


@stored_as("Pad")
class Pad(Layer):
    def forward(self, x: Tensor, sides: Sequence[int]) -> Tensor:
        if all(isinstance(side, int) and side == 0 for side in sides):
            return x
        if has_torch_function((x,)):  # A campaign's file knows its model by the calls that it saw.
            return F.pad(x, sides, value=self.inputs[0].zero_point)
        left, right, top, bottom = *sides, *[0] * (4 - len(sides))
        return _layers.rearrange(x, (1, 1), (top, left, bottom, right), self.inputs[0].zero_point)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        return F.pad(tensors[0], options["sides"])


def _read(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Operation:
    require(mode == "constant" and value in (None, 0), "it does not pad with zeros")
    require(isinstance(pad, (list, tuple)) and len(pad) <= 4, "it pads the channels")
    return Operation([input], {"sides": pad})


class PadRule(Rule):
    kind = "pad"
    readers: ClassVar = {"pad": _read}
    layer = Pad
    keeps_encoding = keeps_gains = True
