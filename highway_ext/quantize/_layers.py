"""The base of the 8-bit layers that have no weights, and the crossings between float and 8 bits.

A layer's sizes and options arrive with each call, as those of the float function did. A tensor that
is not one of images is seen as images of one row.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.loader import require_support
from .._core.stored import Versioned, stored_as
from .._graph.marks import Leaf
from ..int8 import _layers
from ..int8._activations import activated
from ..int8._layers import Encoding
from . import _onnx


def pair(value: Any) -> list[Any]:
    return list(value) * (2 // len(value)) if isinstance(value, (list, tuple)) else [value, value]


def as_images(x: Tensor, tokens: bool = False) -> Tensor:
    """With `tokens` the channels are the last dimension, and otherwise the second."""
    if tokens:
        return (x if x.dim() == 3 else x.flatten(1, -2))[:, None].permute(0, 3, 1, 2)
    return x if x.dim() == 4 else x[:, :, None] if x.dim() == 3 else x[:, :, None, None]


def shaped_like(images: Tensor, x: Tensor, tokens: bool = False) -> Tensor:
    """Undoes `as_images(x)`, for images that may have other channels or another width."""
    if tokens:
        return images.permute(0, 2, 3, 1).reshape(*x.shape[:-1], images.shape[1])
    return images if x.dim() == 4 else images.flatten(x.dim() - 1)


class Layer(Versioned, Leaf):
    """An 8-bit layer without weights. If `output` is None, it writes its call's `out_dtype`."""

    def __init__(
        self, inputs: Sequence[Encoding], output: Encoding | None, activation: str | None = None
    ) -> None:
        super().__init__()
        self.inputs, self.output, self.activation = tuple(inputs), output, activation

    def _written(self, out_dtype: Any) -> Encoding:
        return Encoding(1.0, 0, out_dtype) if self.output is None else self.output

    def in_floats(self, *tensors: Any, **options: Any) -> Tensor:
        """Computes what the layer does, on float tensors and before the activation."""
        only: Tensor = tensors[0]
        return only

    def in_onnx(self, *tensors: Tensor, out_dtype: Any = None, **options: Any) -> Any:
        slope = options.pop("negative_slope", None)
        pairs = zip(tensors, self.inputs, strict=False)
        floats = [_onnx.dequantized(x, *_onnx.operands_of(encoding)) for x, encoding in pairs]
        result = activated(self.in_floats(*(floats or tensors), **options), self.activation, slope)
        if self.output is None:
            return result.to(out_dtype)
        return _onnx.quantized(result, *_onnx.operands_of(self.output))

    def extra_repr(self) -> str:
        source = " and ".join(str(encoding.dtype) for encoding in self.inputs) or "float"
        fused = f", activation={self.activation!r}" if self.activation else ""
        return f"{source} to {self.output.dtype if self.output else 'float'}{fused}"


@stored_as("Quantize")
class Quantize(Layer):
    """With `finds_nan` it also says which images hold NaN, as `FindNan` would."""

    def forward(self, x: Tensor, tokens: bool = False, finds_nan: bool = False) -> Any:
        require_support("the model's input", x)
        images, encoding = as_images(x, tokens), self._written(None)
        if not finds_nan:
            return shaped_like(_layers.quantize(images, *encoding), x, tokens)
        images, found = _layers.quantize_finding_nan(images, *encoding)
        return shaped_like(images, x, tokens), found

    def in_onnx(self, *tensors: Tensor, out_dtype: Any = None, **options: Any) -> Any:
        result = super().in_onnx(*tensors)
        return (result, None) if options.get("finds_nan") else result


@stored_as("Dequantize")
class Dequantize(Layer):
    def forward(
        self, x: Tensor, *, out_dtype: torch.dtype, channels_last: bool, tokens: bool = False
    ) -> Tensor:
        scale, zero_point, _ = self.inputs[0]
        last = channels_last or tokens or x.dim() == 2
        images = _layers.dequantize(as_images(x, tokens), scale, zero_point, out_dtype, last)
        return shaped_like(images, x, tokens)


@stored_as("AsImages")
class AsImages(Versioned, Leaf):
    """Calls `as_images`, or with `like` undoes it."""

    def forward(self, x: Tensor, tokens: bool, like: Tensor | None = None) -> Tensor:
        return as_images(x, tokens) if like is None else shaped_like(x, like, tokens)

    in_onnx = forward


@stored_as("FindNan")
class FindNan(Versioned, Leaf):
    """Says which images hold NaN. No 8-bit value stands for it, so `RestoreNan` puts it back."""

    def forward(self, x: Tensor) -> Tensor:
        return _layers.holds_nan(x)

    def in_onnx(self, x: Tensor) -> None:
        """A standard QDQ model has no place for this."""


@stored_as("RestoreNan")
class RestoreNan(Versioned, Leaf):
    """Fills the rows of those images with NaN, or all of `x` if it has no row for each image."""

    def forward(self, x: Tensor, found: Tensor, has_rows: bool) -> Tensor:
        if has_rows and x.shape[0] == found.shape[0]:
            return _layers.with_nan(x, found)
        return _layers.with_nan(x, found.any())

    def in_onnx(self, x: Tensor, found: None, has_rows: bool) -> Tensor:
        return x
