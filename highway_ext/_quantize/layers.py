"""Modules for the 8-bit steps that have no weights.

Their sizes and options arrive with each call, as those of the float functions did. A tensor of two
dimensions is a batch of images of one pixel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._int8 import layers
from .._int8.layers import Encoding
from .._loader import require_support


def _pair(value: Any) -> list[Any]:
    return list(value) * (2 // len(value)) if isinstance(value, (list, tuple)) else [value, value]


class Layer(nn.Module):
    """With no `output` encoding, a layer writes the float type that its call names."""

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


class Quantize(Layer):
    def forward(self, x: Tensor) -> Tensor:
        require_support("the model's input", x)
        return layers.quantize(x, *self._written(None))


class Dequantize(Layer):
    def forward(self, x: Tensor, *, out_dtype: torch.dtype, channels_last: bool) -> Tensor:
        scale, zero_point, _ = self.inputs[0]
        if x.dim() == 2:
            return layers.dequantize(x[:, :, None, None], scale, zero_point, out_dtype).flatten(1)
        return layers.dequantize(x, scale, zero_point, out_dtype, channels_last)


class Requantize(Layer):
    def forward(self, *tensors: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return layers.requantize(tensors, self.inputs, self._written(out_dtype), self.activation)


class Cat(Layer):
    def forward(self, *tensors: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return layers.cat(tensors, self.inputs, self._written(out_dtype))


class MaxPool(Layer):
    def forward(
        self, x: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> Tensor:
        window = _pair(kernel_size), _pair(stride), _pair(padding), _pair(dilation)
        return layers.max_pool2d(x, *window, ceil_mode)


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
        return layers.avg_pool2d(x, self.inputs[0], self._written(out_dtype), *window, **counting)


class AdaptiveAvgPool(Layer):
    def forward(
        self, x: Tensor, size: Any, keepdim: bool = True, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        size = [x.shape[2 + i] if side is None else side for i, side in enumerate(_pair(size))]
        pooled = layers.adaptive_avg_pool2d(x, self.inputs[0], self._written(out_dtype), size)
        return pooled if keepdim else pooled.flatten(1)


class Upsample(Layer):
    def forward(
        self, x: Tensor, size: Any, scale_factor: Any, recompute: bool, exact: bool
    ) -> Tensor:
        if size is not None:
            return layers.upsample_nearest2d(x, _pair(size), None, exact)
        factors = [float(factor) for factor in _pair(scale_factor)]
        size = [math.floor(x.shape[2 + i] * factor) for i, factor in enumerate(factors)]
        return layers.upsample_nearest2d(x, size, None if recompute else factors, exact)


class Pad(Layer):
    def forward(self, x: Tensor, sides: Sequence[int]) -> Tensor:
        if all(side == 0 for side in sides):
            return x
        return F.pad(x, sides, value=self.inputs[0].zero_point)


BY_KIND: dict[str, type[Layer]] = {
    "requantize": Requantize,
    "cat": Cat,
    "max_pool": MaxPool,
    "avg_pool": AvgPool,
    "adaptive_pool": AdaptiveAvgPool,
    "upsample": Upsample,
    "pad": Pad,
}
