"""Faults in a float convolution, whose operator replays each chain that a fault touches."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..._core.operators import operators
from ..._sites.fault import Fault
from ..._sites.protocol import run_with_faults
from ..._sites.sites import Site
from ...conv._functions import OPERATOR, Call
from ...conv._subclasses import instrumented_view
from .._padding import padding_of
from .._places import SITE, Places, Source, corrupt, table_of
from ._kind import LayerKind


class Parameters(NamedTuple):
    weight: Tensor
    has_bias: bool


def known_parameters(layer: nn.Module) -> Parameters | None:
    """Returns what the layer will give the operator, or None if only a call can tell."""
    is_redirected = instrumented_view(layer)._is_redirected
    # Reading `layer.weight` may compute it, and so change the layer's state.
    weight = layer._parameters.get("weight")
    if weight is None or nn.parameter.is_lazy(weight) or is_redirected:
        return None
    return Parameters(weight, has_bias=layer._parameters.get("bias", True) is not None)


def _foresee(layer: nn.Conv2d) -> Places | None:
    if (known := known_parameters(layer)) is None:
        return None
    outputs, inputs = known.weight.shape[:2]
    return Places.of_chain(
        known.weight.shape,
        known.has_bias,
        input=(inputs * layer.groups, None, None),
        output=(outputs, None, None),
        dtype=known.weight.dtype,
        images=None,
    )


def _working_dtype(tensor: Tensor) -> torch.dtype:
    """Returns the dtype that the tensor will have after autocast."""
    device = tensor.device.type
    is_cast = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    if is_cast and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return tensor.dtype


@functools.lru_cache(1024)
def _output_shape(
    input: torch.Size,
    weight: torch.Size,
    stride: tuple[int, ...],
    padding: tuple[int, ...] | None,
    dilation: tuple[int, ...],
    groups: int,
) -> torch.Size:
    """Returns the output's shape, or raises the operator's own error if the sizes do not fit."""
    tensors = torch.empty(input, device="meta"), torch.empty(weight, device="meta")
    return OPERATOR(*tensors, None, stride, padding, dilation, groups).shape


def places_of(call: Call, input: Tensor) -> Places:
    """Returns the call's sites. `input` is the layer's own, before any padding that it added."""
    output = _output_shape(
        call.input.shape,
        call.weight.shape,
        tuple(call.stride),
        None if call.padding is None else tuple(call.padding),
        tuple(call.dilation),
        call.groups,
    )
    return Places.of_chain(
        call.weight.shape,
        has_bias=call.bias is not None,
        input=input.shape[-3:],
        output=output[-3:],
        dtype=_working_dtype(call.input),
        images=len(call.input) if call.input.dim() == 4 else 1,
    )


def run_with_table(caller: str, call: Call, table: np.ndarray) -> Tensor:
    """Returns the call's result with the faults of an operator's table."""
    return operators.conv2d_with_faults.default(
        caller,
        call.input,
        call.weight,
        call.bias,
        call.stride,
        call.padding,
        call.dilation,
        call.groups,
        torch.from_numpy(table),
    )


def _run(layer: nn.Conv2d, call: Call, source: Source) -> Tensor:
    padding = padding_of(call.input)
    places = places_of(call, call.input if padding is None else padding.input)
    rows = source(places)
    if not len(rows):
        return call.run()
    table = table_of(rows, places.shapes)
    if padding is not None and (in_input := table[:, SITE] == Site.INPUT).any():
        # Autocast would widen the input for the padding, which changes a NaN's bits.
        with torch.autocast(call.input.device.type, enabled=False):
            input = padding.input.to(places.dtypes[Site.INPUT])
            call = call._replace(input=padding.pad(corrupt("inject", input, table[in_input])))
        table = table[~in_input]
    return run_with_table("inject", call, table)


@run_with_faults.register
def _run_function(call: Call, faults: Sequence[Fault]) -> Tensor:
    """Implements `conv2d(..., faults=faults)`."""
    places = places_of(call, call.input)
    for fault in faults:
        if fault.parameter not in (None, fault.site):
            raise ValueError(f"conv2d: parameter is {fault.parameter!r}, but None is expected")
    if not faults:
        return call.run()
    rows = places.drawn(places.rows("conv2d", faults))
    return run_with_table("conv2d", call, table_of(rows, places.shapes))


KIND = LayerKind(nn.Conv2d, _foresee, _run)
