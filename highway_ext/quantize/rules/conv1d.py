"""Conv1d, as a convolution over images of one row."""

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from .._graphs.templates import Ref
from .._layers import pair
from .._plan import Step
from ._rule import Operation, require_gain
from .convolution import ConvolutionRule, read_convolution

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring


class Conv1dRule(ConvolutionRule):
    kind = "conv1d"
    readers: ClassVar = {"conv1d": read_convolution}
    ranks = (3,)

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        super().plan(planner, step, operation)
        require_gain(planner, step)

    def geometry(self, step: Step) -> dict[str, Any]:
        geometry = super().geometry(step)
        for name, across in ("stride", 1), ("padding", 0), ("dilation", 1):
            if not isinstance(geometry[name], str):
                geometry[name] = across, pair(geometry[name])[1]
        return geometry

    def filters(self, step_options: dict[str, Any], weight: Tensor) -> Tensor:
        return weight[:, :, None]

    def float_weights(
        self, step_options: Any, filters: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        return filters[:, :, 0], bias

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        return wiring.call_on_images(step, inputs, **output)
