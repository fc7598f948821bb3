"""One call of an int8 layer, with faults.

Sums of integers are exact in any order, so whatever a fault reaches can be computed again by the
ordinary kernels, as a smaller convolution, and written over the layer's output.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import Checks
from .._core.torch_private import never_compiled
from .._sites.places import IMAGE, INDEX, SITE, Places, table_of
from .._sites.sites import Site
from ..conv._strikes import corrupt
from . import _arguments, _operators
from ._functions import convolve

if TYPE_CHECKING:
    from ._prepared import PreparedLayer

_check = Checks("inject")
_MAX_CHANNELS = 2**16  # in one of the smaller convolutions
_MAX_GATHERED = 2**28  # bytes of its input


def places_of(
    layer: "PreparedLayer", input: Any, output: Any, out_dtype: torch.dtype, images: int | None
) -> Places:
    """`input` and `output` are the heights and widths."""
    outputs, inputs = layer._weight_shape[:2]
    sites = {
        Site.WEIGHT: (tuple(layer._weight_shape), torch.int8),
        Site.INPUT: ((inputs * layer.groups, *input), layer.input_dtype),
        Site.OUTPUT: ((outputs, *output), out_dtype),
        Site.ACCUMULATOR: ((outputs, *output), torch.int32),
    }
    shapes = {site: shape for site, (shape, _) in sites.items()}
    return Places(shapes, {site: dtype for site, (_, dtype) in sites.items()}, 0, images)


def _sent(values: np.ndarray, device: torch.device) -> Tensor:
    """Only a copy from pinned memory never makes the host wait."""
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
        layer: "PreparedLayer",
        input: Tensor,
        residual: Tensor | None,
        gain: Tensor | None,
        out_dtype: torch.dtype,
    ) -> None:
        self.layer, self.input, self.residual = layer, input, residual
        self.gain, self.out_dtype = gain, out_dtype

    def prepare(self, weight: Tensor, bias: Tensor | None, scale: Tensor, groups: int) -> Tensor:
        """As the layer does, but with the values left on the device."""
        layer = self.layer
        values = layer._buffers | {"weight_scale": scale, "input_zero_point": layer._input_origin()}
        return _operators.prepare(
            _check.caller,
            weight,
            bias,
            layer.stride,
            layer.dilation,
            groups,
            layer.input_dtype,
            layer.residual_dtype,
            *_arguments.values(_check, *map(values.get, _arguments.VALUES)),
            layer.out_dtype,
            layer.activation,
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
        """A convolution whose outputs are requantized as those of the layer's `channels` are."""
        layer = self.layer
        return _operators.convolve(
            _check.caller,
            input,
            self.prepare(weight, bias, layer.weight_scale[channels], groups),
            residual,
            self.gain,
            _picked(layer.float_bias, channels),
            list(weight.shape),
            layer.stride,
            sides,
            layer.dilation,
            groups,
            self.out_dtype,
            None,
        )

    def sums(self, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        layer = self.layer
        geometry = layer.stride, layer._sides or "same", layer.dilation, groups
        values = None, None, None, None, layer._input_origin(), 0, None, None
        return convolve(_check, (input, weight, bias, None), geometry, values)

    def redo_planes(self, table: np.ndarray, output: Tensor, sums: Tensor | None) -> None:
        """Each pair of an image and a filter that differs in it becomes a group of its own."""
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
        """Each corrupted sum becomes the bias of a filter of zeros."""
        sums = corrupt(_check.caller, sums, table)
        everywhere = table[:, IMAGE] < 0
        index = table[:, [IMAGE, INDEX, INDEX + 1, INDEX + 2]]
        spread = np.repeat(index[everywhere], len(output), axis=0)
        spread[:, 0] = np.arange(len(spread)) % len(output)
        index = np.concatenate([index[~everywhere], spread])
        for part in _slices(len(index), _MAX_CHANNELS):
            where = _sent(index[part].T, output.device).unbind()
            residual = _picked(self.residual, *where)
            output[where] = self.outputs(
                self.input.new_zeros(1, 1, 1),
                self.layer.weight.new_zeros(len(where[0]), 1, 1, 1),
                sums[where],
                where[1],
                None if residual is None else residual.view(-1, 1, 1),
                [0] * 4,
                1,
            ).flatten()


def _with_input_faults(layer: "PreparedLayer", input: Tensor, table: np.ndarray) -> Tensor:
    """A fault in the layer's own input is in the border that was copied from it, too."""
    if layer._border is None or not len(table):
        return corrupt(_check.caller, input, table)
    own = corrupt(_check.caller, F.pad(input, [-side for side in layer._border]), table)
    with torch.autocast(input.device.type, enabled=False):
        return F.pad(own.float(), layer._border, layer.padding_mode).to(input.dtype)


@never_compiled
def strike(layer: "PreparedLayer", others: tuple[Any, ...], source: Tensor | None = None) -> Tensor:
    """`others` is what `operators.convolve` takes. `source` is the float input, if any."""
    assert layer._tap is not None
    caller, input, prepared, residual, gain, *rest = others
    out_dtype = rest[-2]
    geometry = layer.stride, layer._sides, layer.dilation
    stand_in = input.to("meta")
    shape = _operators.fake_output(caller, stand_in, layer._weight_shape, geometry, out_dtype).shape
    left, right, top, bottom = layer._border or (0, 0, 0, 0)
    own = input.shape[-2] - top - bottom, input.shape[-1] - left - right
    places = places_of(layer, own, shape[-2:], out_dtype, len(input) if input.dim() == 4 else 1)
    table = table_of(layer._tap(places), places.shapes)
    at = {site: table[table[:, SITE] == site] for site in places.shapes}

    input = _with_input_faults(layer, input, at[Site.INPUT])
    redo = _Redo(layer, _batched(input), _batched(residual), gain, out_dtype)
    shared = at[Site.WEIGHT][:, IMAGE] < 0
    weight = corrupt(_check.caller, layer.weight, at[Site.WEIGHT][shared])
    if shared.any():
        prepared = redo.prepare(weight, layer.bias, layer.weight_scale, layer.groups)
    others = caller, input, prepared, residual, gain, *rest
    if source is None:
        output = _operators.convolve(*others)
    else:
        output = _operators.straight_through(source, weight, layer.weight_scale, *others)

    if output.numel():
        values = _batched(output.detach())
        sums = None
        if len(at[Site.ACCUMULATOR]):
            sums = redo.sums(redo.input, weight, layer.bias, layer.groups)
        if not shared.all():
            redo.redo_planes(at[Site.WEIGHT], values, sums)
        if sums is not None:
            redo.redo_values(at[Site.ACCUMULATOR], values, sums)
    return corrupt(_check.caller, output, at[Site.OUTPUT])
