"""The sum of two tensors of one shape, with the activation that follows it."""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._graphs.graph import Form
from .._layers import Layer
from .._plan import Step
from ._rule import Operation, Rule, has_no_constants, require

if TYPE_CHECKING:
    from .._planning import Planner


@stored_as("Requantize")
class Requantize(Layer):
    """Applies the activation to one tensor, or to the sum of two. A `gate` multiplies the first."""

    def forward(
        self, *tensors: Tensor, out_dtype: torch.dtype | None = None, **options: Any
    ) -> Tensor:
        output = self._written(out_dtype)
        return _layers.requantize(tensors, self.inputs, output, self.activation, **options)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        first = tensors[0] * options["gate"].float() if "gate" in options else tensors[0]
        return first + tensors[1] if len(tensors) > 1 else first


def _read(input: Any, other: Any, *, alpha: Any = 1) -> Operation:
    require(alpha == 1, "it scales its second operand")
    return Operation([input, other])


class AddRule(Rule):
    kind = "add"
    readers: ClassVar = {"add radd iadd": _read}
    layer = Requantize
    ranks = 2, 3, 4, 5
    keeps_gains = True

    def check(self, forms: dict[int, Form], operation: Operation) -> None:
        first, second = map(forms.__getitem__, operation.inputs)
        require(first.shape == second.shape, "it broadcasts")
        require(first.dtype == second.dtype, "its operands' dtypes differ")

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        super().plan(planner, step, operation)
        planner.fuse(step, "activation", has_no_constants)
