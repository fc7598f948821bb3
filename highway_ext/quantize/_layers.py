"""Modules for the 8-bit steps that have no weights.

Their sizes and options arrive with each call, as those of the float functions did. A tensor of two
dimensions is a batch of images of one pixel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.loader import require_support
from .._core.stored import Versioned, stored_as
from .._graph.marks import Leaf
from ..int8 import _layers
from ..int8._layers import Encoding


def _pair(value: Any) -> list[Any]:
    return list(value) * (2 // len(value)) if isinstance(value, (list, tuple)) else [value, value]


class Layer(Versioned, Leaf):
    """An 8-bit layer without weights. If `output` is None, it writes its call's `out_dtype`."""

    def __init__(
        self, inputs: Sequence[Encoding], output: Encoding | None, activation: str | None = None
    ) -> None:
        super().__init__()
        self.inputs, self.output, self.activation = tuple(inputs), output, activation

    def _written(self, out_dtype: Any) -> Encoding:
        return Encoding(1.0, 0, out_dtype) if self.output is None else self.output

    def extra_repr(self) -> str:
        source = " and ".join(str(encoding.dtype) for encoding in self.inputs) or "float"
        fused = f", activation={self.activation!r}" if self.activation else ""
        return f"{source} to {self.output.dtype if self.output else 'float'}{fused}"


@stored_as("Quantize")
class Quantize(Layer):
    def forward(self, x: Tensor) -> Tensor:
        require_support("the model's input", x)
        return _layers.quantize(x, *self._written(None))


@stored_as("Dequantize")
class Dequantize(Layer):
    def forward(self, x: Tensor, *, out_dtype: torch.dtype, channels_last: bool) -> Tensor:
        scale, zero_point, _ = self.inputs[0]
        if x.dim() == 2:
            return _layers.dequantize(x[:, :, None, None], scale, zero_point, out_dtype).flatten(1)
        return _layers.dequantize(x, scale, zero_point, out_dtype, channels_last)


@stored_as("Requantize")
class Requantize(Layer):
    def forward(self, *tensors: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return _layers.requantize(tensors, self.inputs, self._written(out_dtype), self.activation)


@stored_as("Cat")
class Cat(Layer):
    def forward(self, *tensors: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return _layers.cat(tensors, self.inputs, self._written(out_dtype))


@stored_as("MaxPool")
class MaxPool(Layer):
    def forward(
        self, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> Tensor:
        window = _pair(kernel_size), _pair(stride), _pair(padding), _pair(dilation)
        return _layers.max_pool2d(x, *window, ceil_mode)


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
        window = _pair(kernel_size), _pair(stride), _pair(padding)
        return _layers.avg_pool2d(x, self.inputs[0], self._written(out_dtype), *window, **counting)


@stored_as("AdaptiveAvgPool")
class AdaptiveAvgPool(Layer):
    def forward(
        self, x: Tensor, size: Any, keepdim: bool = True, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        size = [x.shape[2 + i] if side is None else side for i, side in enumerate(_pair(size))]
        pooled = _layers.adaptive_avg_pool2d(x, self.inputs[0], self._written(out_dtype), size)
        return pooled if keepdim else pooled.flatten(1)


@stored_as("Upsample")
class Upsample(Layer):
    def forward(
        self, x: Tensor, size: Any, scale_factor: Any, recompute: bool, exact: bool
    ) -> Tensor:
        if size is not None:
            return _layers.upsample_nearest2d(x, _pair(size), None, exact)
        factors = [float(factor) for factor in _pair(scale_factor)]
        size = [math.floor(x.shape[2 + i] * factor) for i, factor in enumerate(factors)]
        return _layers.upsample_nearest2d(x, size, None if recompute else factors, exact)


@stored_as("Pad")
class Pad(Layer):
    def forward(self, x: Tensor, sides: Sequence[int]) -> Tensor:
        if all(side == 0 for side in sides):
            return x
        return F.pad(x, sides, value=self.inputs[0].zero_point)


BY_KIND: dict[str, type[Layer]] = {
    "quantize": Quantize,
    "dequantize": Dequantize,
    "requantize": Requantize,
    "cat": Cat,
    "max_pool": MaxPool,
    "avg_pool": AvgPool,
    "adaptive_pool": AdaptiveAvgPool,
    "upsample": Upsample,
    "pad": Pad,
}
