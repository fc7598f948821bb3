"""ONNX's QuantizeLinear and DequantizeLinear, for both of torch's exporters."""

import sys
from typing import Any

import torch
from torch import Tensor

from ..int8._layers import Encoding


def is_writing_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


class _Traced(torch.autograd.Function):
    """The tracing exporter runs the model on real values, so `forward` has to compute."""

    @staticmethod
    def forward(ctx: Any, name: str, x: Tensor, scale: Tensor, zero_point: Any = None) -> Tensor:
        if scale.dim():  # The zero point of weights is 0.
            return x * scale.view([-1] + [1] * (x.dim() - 1))
        offset = zero_point.float()
        if name == "DequantizeLinear":
            return (x.float() - offset) * scale
        limits = torch.iinfo(zero_point.dtype)
        return ((x / scale).round() + offset).clamp(limits.min, limits.max).to(zero_point.dtype)

    @staticmethod
    def symbolic(graph: Any, name: str, *inputs: Any) -> Any:
        return graph.op(name, *inputs, axis_i=0)


def _node(name: str, dtype: torch.dtype, x: Tensor, *encoding: Tensor) -> Tensor:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return _Traced.apply(name, x, *encoding)  # type: ignore[no-untyped-call, no-any-return]
    inputs, attributes = (x, *encoding), {"axis": 0}
    node = torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=x.shape)  # type: ignore[arg-type]
    return node.to(x.device)


def operands_of(encoding: Encoding) -> tuple[Tensor, Tensor]:
    scale = torch.tensor(encoding.scale, dtype=torch.float32)
    return scale, torch.tensor(encoding.zero_point, dtype=encoding.dtype)


def quantized(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return _node("QuantizeLinear", zero_point.dtype, x.float(), scale, zero_point)


def dequantized(x: Tensor, *encoding: Tensor) -> Tensor:
    """Takes a scale and any zero point, for the whole of `x` or for each `x[i]`."""
    return _node("DequantizeLinear", torch.float32, x, *encoding)
