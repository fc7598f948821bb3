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
    def forward(ctx: Any, name: str, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        shape = [-1] + [1] * (x.dim() - 1) if scale.dim() else []
        scale, offset = scale.view(shape), zero_point.view(shape).float()
        if name == "DequantizeLinear":
            return (x.float() - offset) * scale
        limits = torch.iinfo(zero_point.dtype)
        return ((x / scale).round() + offset).clamp(limits.min, limits.max).to(zero_point.dtype)

    @staticmethod
    def symbolic(graph: Any, name: str, *inputs: Any) -> Any:
        return graph.op(name, *inputs, axis_i=0)


def _node(name: str, x: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return _Traced.apply(name, x, scale, zero_point)  # type: ignore[no-untyped-call, no-any-return]
    inputs, attributes = (x, scale, zero_point), {"axis": 0}
    node = torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=x.shape)  # type: ignore[arg-type]
    return node.to(x.device)


def tensors_of(encoding: Encoding) -> tuple[Tensor, Tensor]:
    scale = torch.tensor(encoding.scale, dtype=torch.float32)
    return scale, torch.tensor(encoding.zero_point, dtype=encoding.dtype)


def quantized(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return _node("QuantizeLinear", x.float(), scale, zero_point, zero_point.dtype)


def dequantized(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """A `scale` and a `zero_point` of one dimension have an entry for each `x[i]`."""
    return _node("DequantizeLinear", x, scale, zero_point, torch.float32)
