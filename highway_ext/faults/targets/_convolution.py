"""Convolutions of any dimension, and transposed ones, on PyTorch's kernels."""

import functools
import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..._core import torch_private
from ...conv._functions import Call
from ._kind import ModuleKind, Sums


def _batch_dim(layer: Any, input: Tensor) -> int | None:
    return None if input.dim() == len(layer.kernel_size) + 1 else 0


def _as_chains(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Call:
    """Gathers each window into one pixel: its channels in turn, and the taps within each."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    windows, rank = F.pad(input, layer._reversed_padding_repeated_twice, mode), input.dim() - 2
    for axis, (size, stride, dilation) in enumerate(
        zip(layer.kernel_size, layer.stride, layer.dilation, strict=True), 2
    ):
        windows = windows.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    places = math.prod(windows.shape[2 : 2 + rank])
    taps_first = windows.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    pixels = taps_first.reshape(len(input), -1, 1, places)
    return Call(pixels, weight.flatten(1)[:, :, None, None], bias, [1], [0], [1], layer.groups)


def _sums(layer: Any) -> Sums | None:
    """A transposed convolution scatters its products, and a subclass may compute anything."""
    for base in nn.Conv1d, nn.Conv3d:
        methods = "forward", "_conv_forward"
        if all(getattr(type(layer), name, None) is getattr(base, name) for name in methods):
            steps = layer.in_channels // layer.groups * math.prod(layer.kernel_size)
            return Sums(steps, functools.partial(_as_chains, layer), has_features_last=False)
    return None


KIND = ModuleKind(lambda layer: isinstance(layer, torch_private.ConvNd), _batch_dim, sums=_sums)
