"""Tells which of PyTorch's tools is looking at the call."""

import torch
from torch import Tensor

from .._core import torch_private


def is_recorded() -> bool:
    """Whether the call becomes a program that must hold for other inputs, with no guards."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_onnx() -> bool:
    return is_recorded() and torch.onnx.is_in_onnx_export()  # The second imports the exporter.


def needs_plain_operations() -> bool:
    """Whether the tool cannot take our operator."""
    return torch_private.is_forward_mode() or is_onnx()


def is_readable(tensor: Tensor) -> bool:
    """Whether the host may act on the tensor's values. On a GPU, it must wait for them."""
    if is_recorded() or torch_private.are_transforms_active():
        return False
    return type(tensor) is Tensor and not tensor.is_meta


def is_captured(tensor: Tensor) -> bool:
    """Whether work on this tensor goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    device = "cuda" if input.is_cuda else "cpu" if input.is_cpu else None
    return (
        torch.get_autocast_dtype(device) if device and torch.is_autocast_enabled(device) else None
    )
