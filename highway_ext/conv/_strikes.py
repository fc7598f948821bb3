"""One call of the convolution, and the same call with faults."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._core.operators import operators
from .._sites.hooks import Source
from .._sites.places import INDEX, SITE, Places, table_of
from .._sites.sites import Site


class Padded(NamedTuple):
    """How the operator's input was made from the layer's own, which is what faults aim at."""

    source: Tensor
    pad: Callable[[Tensor], Tensor]


class Call(NamedTuple):
    """The operator's arguments."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Sequence[int]
    padding: Sequence[int] | None
    dilation: Sequence[int]
    groups: int


def working_dtype(tensor: Tensor) -> torch.dtype:
    """What autocast will make of the tensor."""
    device = tensor.device.type
    is_cast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    if is_cast and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


@functools.lru_cache(1024)
def _output_shape(input: torch.Size, weight: torch.Size, *options: Any) -> torch.Size:
    """It checks the geometry too."""
    tensors = torch.empty(input, device="meta"), torch.empty(weight, device="meta")
    return operators.conv2d.default(*tensors, None, *options).shape


def corrupt(caller: str, tensor: Tensor, table: np.ndarray) -> Tensor:
    return operators.corrupt(caller, tensor, torch.from_numpy(table)) if len(table) else tensor


def strike(
    caller: str,
    call: Call,
    source: Source,
    padded: Padded | None = None,
    tokens: Sequence[int] | None = None,
) -> Tensor:
    """`tokens` are a Linear layer's sizes between the batch and the features."""
    input, weight, bias, *options = call
    hashable = (tuple(o) if isinstance(o, list) else o for o in options)
    output = _output_shape(input.shape, weight.shape, *hashable)
    own = input if padded is None else padded.source
    dtype, images = working_dtype(input), len(input) if input.dim() == 4 else 1
    places = seen = Places.of_chain(
        weight.shape, bias is not None, own.shape[-3:], output[-3:], dtype, images
    )
    if tokens is not None:
        ends = (*tokens, weight.shape[1]), (*tokens, len(weight))
        seen = Places.of_chain(weight.shape[:2], bias is not None, *ends, dtype, images)
    rows = source(seen)
    if not len(rows):
        return operators.conv2d.default(*call)

    if tokens is None:
        table = table_of(rows, places.shapes)
    else:  # The user's features are last, and the convolution's first.
        turned = {s: v if s <= Site.BIAS else v[::-1] for s, v in places.shapes.items()}
        table = table_of(rows, turned)
        index, activations = table[:, INDEX : INDEX + 3], table[:, SITE] > Site.BIAS
        index[activations] = index[activations, ::-1]
    if padded is not None and (early := table[:, SITE] == Site.INPUT).any():
        # Autocast would widen it for the padding, which changes a NaN's bits.
        with torch.autocast(input.device.type, enabled=False):
            input = padded.pad(corrupt(caller, own.to(dtype), table[early]))
        table = table[~early]
    return operators.conv2d_with_faults(
        caller, input, weight, bias, *options, torch.from_numpy(table)
    )
