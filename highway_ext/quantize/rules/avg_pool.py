"""Average pooling."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._layers import Layer, pair
from ._rule import Operation, Rule


@stored_as("AvgPool")
class AvgPool(Layer):
    def forward(
        self,
        x: Tensor,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        out_dtype: torch.dtype | None = None,
        **counting: Any,
    ) -> Tensor:
        window = pair(kernel_size), pair(stride), pair(padding)
        return _layers.avg_pool2d(x, self.inputs[0], self._written(out_dtype), *window, **counting)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        return F.avg_pool2d(tensors[0], **options)


def _read(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Operation:
    window = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
    counting = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return Operation([input], {**window, "ceil_mode": ceil_mode, **counting})


class AvgPoolRule(Rule):
    kind = "avg_pool"
    readers: ClassVar = {"avg_pool2d": _read}
    layer = AvgPool
    keeps_gains = True
