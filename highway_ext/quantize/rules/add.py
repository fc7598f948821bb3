"""The sum of two tensors of one shape, with the activation that follows it."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._graphs.graph import Form
from .._layers import Layer
from .._plan import Step
from ._rule import Operation, Rule, require

if TYPE_CHECKING:
    from .._planning import Planner


@stored_as("Requantize")
class Requantize(Layer):
    """Applies the activation to one tensor, or to the sum of two."""

    def forward(self, *tensors: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return _layers.requantize(tensors, self.inputs, self._written(out_dtype), self.activation)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        return tensors[0] + tensors[1] if len(tensors) > 1 else tensors[0]


def _read(input: Any, other: Any, *, alpha: Any = 1) -> Operation:
    require(alpha == 1, "it scales its second operand")
    return Operation([input, other])


class AddRule(Rule):
    kind = "add"
    readers: ClassVar = {"add radd iadd": _read}
    layer = Requantize
    keeps_gains = True

    def check(self, forms: list[Form], operation: Operation) -> None:
        first, second = forms
        require(first.shape == second.shape, "it broadcasts")
        require(first.dtype == second.dtype, "its operands' dtypes differ")

    def plan(self, planner: "Planner", step: Step) -> None:
        super().plan(planner, step)
        planner.fuse(step, "activation")
