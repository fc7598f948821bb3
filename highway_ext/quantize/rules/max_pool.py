"""Max pooling."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._layers import Layer, pair
from ._rule import Operation, Rule, require


@stored_as("MaxPool")
class MaxPool(Layer):
    def forward(
        self, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> Tensor:
        window = pair(kernel_size), pair(stride), pair(padding), pair(dilation)
        return _layers.max_pool2d(x, *window, ceil_mode)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        return F.max_pool2d(tensors[0], **options)


def _read(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Operation:
    require(not return_indices, "it returns indices")
    window = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    return Operation([input], {**window, "dilation": dilation, "ceil_mode": ceil_mode})


class MaxPoolRule(Rule):
    kind = "max_pool"
    readers: ClassVar = {"max_pool2d": _read}
    layer = MaxPool
    keeps_encoding = keeps_gains = True
