"""Linear, after global pooling or on tokens, as a convolution over images of one row."""

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from .._graphs.graph import Form
from .._graphs.templates import Ref
from .._plan import Step
from ._rule import Operation, WeightedRule, require, require_gain, weights

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring


def _read(input: Any, weight: Any, bias: Any = None) -> Operation:
    constants = weights(weight, bias)
    require(weight.dim() == 2, "its weight is not a matrix")
    return Operation([input], {}, constants)


class LinearRule(WeightedRule):
    kind = "linear"
    readers: ClassVar = {"linear": _read}
    ranks = 2, 3, 4, 5

    def check(self, forms: dict[int, Form], operation: Operation) -> None:
        if len(forms[operation.inputs[0]].shape) > 2:
            operation.options["tokens"] = True

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        require(step.has_tokens or planner.is_bytes(step.inputs[0]), "its input is float")
        self.fuse_scalings(planner, step)
        self.fuse_ending(planner, step)
        require_gain(planner, step)
        # A residual stream is read by every later layer, and has outliers. It stays float.
        step.writes_float = planner.kinds_of_readers(step.output) != {"linear"}

    def filters(self, step_options: dict[str, Any], weight: Tensor) -> Tensor:
        return weight[:, :, None, None]

    def float_weights(
        self, step_options: Any, filters: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        return filters.flatten(1), bias

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        return wiring.call_on_images(step, inputs, **output)
