"""Faults in an int8 layer.

Sums of integers are exact in any order, so whatever a fault reaches can be computed again by the
ordinary kernels, as a smaller convolution, and written over the layer's output.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.arguments import Checks
from ..._sites.sites import Site
from ...int8 import _arguments, _operators
from ...int8._functions import convolve
from ...int8._operators import Call, Operands
from ...int8._prepared import PreparedLayer
from .._places import IMAGE, INDEX, SITE, Places, Source, corrupt, table_of
from ._kind import LayerKind

_check = Checks("inject")
_MAX_CHANNELS = 2**16  # in one of the smaller convolutions
_MAX_GATHERED = 2**28  # bytes of its input


def _places(
    layer: PreparedLayer, input: Any, output: Any, out_dtype: torch.dtype, images: int | None
) -> Places:
    """Returns the layer's sites. `input` and `output` are each a height and a width."""
    outputs, inputs = layer._weight_shape[:2]
    sites = {
        Site.WEIGHT: (tuple(layer._weight_shape), torch.int8),
        Site.INPUT: ((inputs * layer.groups, *input), layer.input_dtype),
        Site.OUTPUT: ((outputs, *output), out_dtype),
        Site.ACCUMULATOR: ((outputs, *output), torch.int32),
    }
    shapes = {site: shape for site, (shape, _) in sites.items()}
    return Places(shapes, {site: dtype for site, (_, dtype) in sites.items()}, 0, images)


def _foresee(layer: PreparedLayer) -> Places:
    widest = layer.out_dtype if layer.out_dtype in _arguments.BYTES else torch.float32
    return _places(layer, (None, None), (None, None), widest, images=None)


def _sent(values: np.ndarray, device: torch.device) -> Tensor:
    """Copies the values to the device, by way of pinned memory so that the host never waits."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _picked(tensor: Tensor | None, *index: Tensor) -> Tensor | None:
    return None if tensor is None else tensor[index]


def _batched(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.dim() == 4 else tensor[None]


def _slices(count: int, most: int) -> Iterator[slice]:
    return (slice(first, min(first + most, count)) for first in range(0, count, most))


class _Redo:
    """Computes parts of one call's output again. Its tensors have a batch."""

    def __init__(
        self,
        layer: PreparedLayer,
        input: Tensor,
        residual: Tensor | None,
        gain: Tensor | None,
        out_dtype: torch.dtype,
    ) -> None:
        self.layer, self.input, self.residual = layer, input, residual
        self.gain, self.out_dtype = gain, out_dtype

    def prepare(self, weight: Tensor, bias: Tensor | None, channels: Any, groups: int) -> Tensor:
        """Prepares a block for those of the layer's channels, but reads no value on the host."""
        layer = self.layer
        values = {name: layer._buffers.get(name) for name in _arguments.VALUES}
        for name in "weight_scale", *_arguments.CURVE_VALUES:
            values[name] = _picked(layer._buffers.get(name), channels)
        return _operators.prepare(
            _check.caller,
            weight,
            bias,
            layer.stride,
            layer.dilation,
            groups,
            layer.input_dtype,
            layer.residual_dtype,
            *_arguments.values(_check, **values | {"input_zero_point": layer._input_origin()}),
            layer.out_dtype,
            layer.activation,
            layer.residual_last,
        )

    def outputs(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        channels: Tensor,
        residual: Tensor | None,
        sides: list[int] | None,
        groups: int,
    ) -> Tensor:
        """Convolves, and requantizes the outputs as the layer does for its `channels`."""
        layer = self.layer
        operands = Operands(
            caller=_check.caller,
            input=input,
            prepared=self.prepare(weight, bias, channels, groups),
            residual=residual,
            gain=self.gain,
            float_bias=_picked(layer.float_bias, channels),
            weight_shape=list(weight.shape),
            stride=layer.stride,
            padding=sides,
            dilation=layer.dilation,
            groups=groups,
            out_dtype=self.out_dtype,
            channels_last=None,
        )
        return _operators.convolve(*operands)

    def sums(self, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        """Returns the int32 sums of a convolution with the layer's geometry."""
        layer = self.layer
        return convolve(
            _check,
            input,
            weight,
            bias,
            layer.stride,
            layer._sides or "same",
            layer.dilation,
            groups,
            input_zero_point=layer._input_origin(),
            weight_zero_point=0,
        )

    def redo_planes(self, table: np.ndarray, output: Tensor, sums: Tensor | None) -> None:
        """Recomputes the output planes whose filter has a fault for one image alone.

        Each such pair of an image and a filter becomes one group of a grouped convolution.
        """
        layer, device = self.layer, output.device
        outputs, inputs = layer._weight_shape[:2]
        own = table[:, IMAGE] >= 0
        pairs = np.unique(table[own][:, [IMAGE, INDEX]], axis=0)
        gathered = inputs * max(self.input[0, 0].numel(), layer.weight[0, 0].numel())
        most = max(1, min(_MAX_CHANNELS // inputs, _MAX_GATHERED // gathered))
        for part in _slices(len(pairs), most):
            images, channels = pairs[part].T
            applies = (table[:, IMAGE, None] == images) | ~own[:, None]
            rows, planes = np.nonzero(applies & (table[:, INDEX, None] == channels))
            local = table[rows]
            local[:, IMAGE], local[:, INDEX] = -1, planes

            groups = channels // (outputs // layer.groups)
            image, channel, group = _sent(np.stack([images, channels, groups]), device)
            weight = corrupt(_check.caller, layer.weight[channel], local)
            input = self.input.unflatten(1, (layer.groups, inputs))[image, group].flatten(0, 1)
            bias, residual = _picked(layer.bias, channel), _picked(self.residual, image, channel)
            output[image, channel] = self.outputs(
                input, weight, bias, channel, residual, layer._sides, len(images)
            )
            if sums is not None:
                sums[image, channel] = self.sums(input, weight, bias, len(images))

    def redo_values(self, table: np.ndarray, output: Tensor, sums: Tensor) -> None:
        """Recomputes the outputs whose accumulator has a fault.

        Each corrupted sum becomes the bias of a filter of zeros, which the kernel requantizes.
        """
        sums = corrupt(_check.caller, sums, table)
        everywhere = table[:, IMAGE] < 0
        index = table[:, [IMAGE, INDEX, INDEX + 1, INDEX + 2]]
        spread = np.repeat(index[everywhere], len(output), axis=0)
        spread[:, 0] = np.arange(len(spread)) % len(output)
        index = np.concatenate([index[~everywhere], spread])
        for part in _slices(len(index), _MAX_CHANNELS):
            where = _sent(index[part].T, output.device).unbind()
            _, channels, _, _ = where
            residual = _picked(self.residual, *where)
            output[where] = self.outputs(
                input=self.input.new_zeros(1, 1, 1),
                weight=self.layer.weight.new_zeros(len(channels), 1, 1, 1),
                bias=sums[where],
                channels=channels,
                residual=None if residual is None else residual.view(-1, 1, 1),
                sides=[0] * 4,
                groups=1,
            ).flatten()


def _with_input_faults(layer: PreparedLayer, input: Tensor, table: np.ndarray) -> Tensor:
    """Corrupts the input, and any copy of a corrupted value in the border that the layer added."""
    if layer._border is None or not len(table):
        return corrupt(_check.caller, input, table)
    own = corrupt(_check.caller, F.pad(input, [-side for side in layer._border]), table)
    with torch.autocast(input.device.type, enabled=False):
        return F.pad(own.float(), layer._border, layer.padding_mode).to(input.dtype)


def _run(layer: PreparedLayer, call: Call, source: Source) -> Tensor:
    operands = call.operands
    input, out_dtype = operands.input, operands.out_dtype
    shape = _operators.fake_output(
        operands.caller,
        input.to("meta"),
        operands.weight_shape,
        operands.stride,
        operands.padding,
        operands.dilation,
        out_dtype,
    ).shape
    left, right, top, bottom = layer._border or (0, 0, 0, 0)
    own = input.shape[-2] - top - bottom, input.shape[-1] - left - right
    places = _places(layer, own, shape[-2:], out_dtype, len(input) if input.dim() == 4 else 1)
    table = table_of(source(places), places.shapes)
    at = {site: table[table[:, SITE] == site] for site in places.shapes}

    input = _with_input_faults(layer, input, at[Site.INPUT])
    redo = _Redo(layer, _batched(input), _batched(operands.residual), operands.gain, out_dtype)
    shared = at[Site.WEIGHT][:, IMAGE] < 0  # These weight faults apply to every image.
    weight = corrupt(_check.caller, call.weight, at[Site.WEIGHT][shared])
    prepared = operands.prepared
    if shared.any():
        prepared = redo.prepare(weight, layer.bias, slice(None), layer.groups)
    operands = operands._replace(input=input, prepared=prepared)
    output = Call(operands, weight, call.weight_scale, call.source).run()

    if output.numel():
        values = _batched(output.detach())
        sums = None
        if len(at[Site.ACCUMULATOR]):
            sums = redo.sums(redo.input, weight, layer.bias, layer.groups)
        if not shared.all():
            redo.redo_planes(at[Site.WEIGHT], values, sums)
        if sums is not None:
            redo.redo_values(at[Site.ACCUMULATOR], values, sums)
    corrupted = corrupt(_check.caller, output, at[Site.OUTPUT])
    # Bytes keep their padded pixels, which the next layer reads without a copy.
    return output.copy_(corrupted) if out_dtype in _arguments.BYTES else corrupted


KIND = LayerKind(PreparedLayer, _foresee, _run)
