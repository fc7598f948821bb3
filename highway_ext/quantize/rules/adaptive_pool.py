"""Adaptive average pooling, and the mean over height and width."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._layers import Layer, pair
from ._rule import Operation, Rule, require


@stored_as("AdaptiveAvgPool")
class AdaptiveAvgPool(Layer):
    def forward(
        self, x: Tensor, size: Any, keepdim: bool = True, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        size = [x.shape[2 + i] if side is None else side for i, side in enumerate(pair(size))]
        pooled = _layers.adaptive_avg_pool2d(x, self.inputs[0], self._written(out_dtype), size)
        return pooled if keepdim else pooled.flatten(1)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        pooled = F.adaptive_avg_pool2d(tensors[0], options["size"])
        return pooled if options.get("keepdim", True) else pooled.flatten(1)


def _mean(input: Any, dim: Any = None, keepdim: bool = False) -> Operation:
    listed = isinstance(dim, (list, tuple)) and all(isinstance(d, int) for d in dim)
    require(listed and sorted(d % 4 for d in dim) == [2, 3], "it is not over height and width")
    return Operation([input], {"size": 1, "keepdim": keepdim})


class AdaptivePoolRule(Rule):
    kind = "adaptive_pool"
    readers: ClassVar = {
        "adaptive_avg_pool2d": lambda input, output_size: Operation([input], {"size": output_size}),
        "mean": _mean,
    }
    layer = AdaptiveAvgPool
    keeps_gains = True
