"""Concatenation of channels."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._layers import Layer
from .._plan import Step
from ._rule import Operation, Rule, require

if TYPE_CHECKING:
    from .._planning import Planner


@stored_as("Cat")
class Cat(Layer):
    def forward(self, *tensors: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return _layers.cat(tensors, self.inputs, self._written(out_dtype))

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        return torch.cat(tensors, 1)


def _read(tensors: Any, dim: Any = 0, *, axis: Any = None) -> Operation:
    require((dim if axis is None else axis) in (1, -3), "it does not join channels")
    return Operation(list(tensors))


class CatRule(Rule):
    kind = "cat"
    readers: ClassVar = {"cat concat concatenate": _read}
    layer = Cat

    def plan(self, planner: "Planner", step: Step) -> None:
        # An input that a convolution would quantize anyway may as well be joined as bytes.
        suffices = any if planner.kinds_of_readers(step.output) == {"conv"} else all
        require(suffices(map(planner.is_bytes, step.inputs)), "its input is float")
