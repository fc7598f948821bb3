"""Linear after global pooling, as a convolution over images of one pixel."""

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from .._graphs.templates import Ref
from .._plan import Step
from ._rule import Operation, WeightedRule, require, weights

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring

AS_IMAGES = (slice(None), slice(None), None, None)


def _read(input: Any, weight: Any, bias: Any = None) -> Operation:
    constants = weights(weight, bias)
    require(weight.dim() == 2, "its weight is not a matrix")
    return Operation([input], {}, constants)


class LinearRule(WeightedRule):
    kind = "linear"
    readers: ClassVar = {"linear": _read}
    rank = 2

    def plan(self, planner: "Planner", step: Step) -> None:
        super().plan(planner, step)
        step.writes_float = True

    def filters(self, step_options: dict[str, Any], weight: Tensor) -> Tensor:
        return weight[AS_IMAGES]

    def float_weights(
        self, step_options: Any, filters: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        return filters.flatten(1), bias

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        images = wiring.call(".__getitem__", inputs[0], AS_IMAGES)
        return wiring.call(".flatten", super().wire(wiring, step, [images], **output), 1)
