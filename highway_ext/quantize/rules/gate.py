"""Squeeze-and-excite's product, of 8-bit images and a float for each of their channels."""

from typing import TYPE_CHECKING, Any, ClassVar

from .._graphs.graph import Form
from .._graphs.templates import Ref
from .._plan import Step
from ._rule import Operation, Rule, has_no_constants, require, require_images
from .add import Requantize

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring


class GateRule(Rule):
    """A step's inputs are the images, the gate and any residual."""

    kind = "gate"
    readers: ClassVar = {"mul rmul imul": lambda input, other: Operation([input, other])}
    layer = Requantize
    ranks = 2, 3, 4, 5
    keeps_gains = True

    def check(self, forms: dict[int, Form], operation: Operation) -> None:
        first, second = map(forms.__getitem__, operation.inputs)
        require(first.dtype == second.dtype, "its operands' dtypes differ")
        if first.shape[2:] == (1, 1):
            operation.inputs.reverse()

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        images, gate = (planner.graph.forms[number].shape for number in step.inputs)
        require(gate == (*images[:2], 1, 1) != images, "it has no 8-bit form")
        require_images(planner, step.inputs[:1])
        planner.fuse(step, "add", lambda add: any(map(planner.is_bytes, add.inputs)))
        planner.fuse(step, "activation", has_no_constants)

    def needs_a_reader(self, step: Step) -> bool:
        return True

    def step_inputs(self, step: Step) -> list[int]:
        return [step.inputs[0], *step.inputs[2:]]

    byte_inputs = step_inputs

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        images, gate, *residual = inputs
        layer = self.layer_for(wiring, step)
        return wiring.call(layer, images, *residual, gate=gate, **step.options, **output)
