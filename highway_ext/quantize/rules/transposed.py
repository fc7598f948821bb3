"""ConvTranspose2d, as a convolution with a filter for each phase of its stride.

Along one axis, output `q * stride + r - padding` is the sum over `m` of input `q - m` times tap
`m * stride + r`. So each remainder `r` is an ordinary convolution, and the results interleave.
"""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.stored import Versioned, stored_as
from ..._graph.marks import Leaf
from ...int8 import _layers
from .._graphs.templates import Ref
from .._layers import pair
from .._plan import Step
from ._rule import Operation, WeightedRule, require, require_known, weights

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring


class _Axis(NamedTuple):
    size: int  # of the transposed kernel
    stride: int
    padding: int
    output_padding: int

    @property
    def taps(self) -> int:
        return -(-self.size // self.stride)

    @property
    def sides(self) -> tuple[int, int]:
        """The convolution's padding, which gives every phase that the output needs."""
        last = (self.size - self.padding + self.output_padding - 1) // self.stride
        return max(self.taps - 1 - self.padding // self.stride, 0), max(last, 0)

    @property
    def cuts(self) -> tuple[int, int]:
        """How many of the interleaved results lie before the output, and after it."""
        before, after = self.sides
        end = self.size - self.padding + self.output_padding
        return self.padding - (self.taps - 1 - before) * self.stride, (
            after + 1
        ) * self.stride - end


def _axes(options: dict[str, Any]) -> list[_Axis]:
    names = "kernel_size", "stride", "padding", "output_padding"
    return [_Axis(*values) for values in zip(*(pair(options[name]) for name in names), strict=True)]


def _read(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Operation:
    constants = weights(weight, bias)
    options = {"stride": stride, "padding": padding, "output_padding": output_padding}
    require_known("its stride or padding is computed per call", options)
    require(groups == 1 and pair(dilation) == [1, 1], "it is transposed, with groups or dilation")
    return Operation([input], options | {"kernel_size": tuple(weight.shape[2:])}, constants)


@stored_as("Interleave")
class Interleave(Versioned, Leaf):
    """Turns [batch, phases * channels, height, width] into the transposed convolution's output."""

    def forward(self, x: Tensor, strides: Any, rows: Any, columns: Any) -> Tensor:
        if x.is_floating_point():
            return self.in_onnx(x, strides, rows, columns)
        return _layers.rearrange(x, strides, [-rows[0], -columns[0], -rows[1], -columns[1]], 0)

    def in_onnx(self, x: Tensor, strides: Any, rows: Any, columns: Any) -> Tensor:
        batch, channels, height, width = x.shape
        channels //= strides[0] * strides[1]
        phases = x.permute(0, 2, 3, 1).reshape(batch, height, width, *strides, channels)
        height, width = height * strides[0], width * strides[1]
        whole = phases.transpose(2, 3).reshape(batch, height, width, channels).permute(0, 3, 1, 2)
        cut = whole[:, :, rows[0] : height - rows[1], columns[0] : width - columns[1]]
        return cut.contiguous(memory_format=torch.channels_last)


class TransposedRule(WeightedRule):
    kind = "transposed"
    readers: ClassVar = {"conv_transpose2d": _read}

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        self.fuse_scalings(planner, step)
        self.fuse_activation(planner, step)

    def geometry(self, step: Step) -> dict[str, Any]:
        (top, bottom), (left, right) = (axis.sides for axis in _axes(step.options))
        return {"padding": (top, left, bottom, right)}

    def filters(self, step_options: dict[str, Any], weight: Tensor) -> Tensor:
        y, x = _axes(step_options)
        padded = F.pad(weight, (0, x.taps * x.stride - x.size, 0, y.taps * y.stride - y.size))
        split = padded.reshape(*weight.shape[:2], y.taps, y.stride, x.taps, x.stride)
        return split.permute(3, 5, 1, 0, 2, 4).flip(4, 5).flatten(0, 2)

    def float_weights(
        self, step_options: Any, filters: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        y, x = _axes(step_options)
        split = filters.unflatten(0, (y.stride, x.stride, -1)).flip(4, 5).permute(3, 2, 4, 0, 5, 1)  # type: ignore[no-untyped-call]
        weight = split.flatten(4).flatten(2, 3)[:, :, : y.size, : x.size]
        return weight, bias.view(y.stride * x.stride, -1).mean(0)

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        y, x = _axes(step.options)
        phases = super().wire(wiring, step, inputs, **output)
        arguments = Interleave(), phases, (y.stride, x.stride), y.cuts, x.cuts
        return wiring.call(*arguments, is_ours=not step.writes_float)
