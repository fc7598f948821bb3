"""The reshaping between global pooling and Linear layers."""

from typing import TYPE_CHECKING, Any, ClassVar

from .._graphs.templates import Ref
from .._plan import Step
from ._rule import Operation, Rule, require

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring


class FlattenRule(Rule):
    kind = "flatten"
    readers: ClassVar = {
        "flatten reshape view": lambda input, *sizes, **options: Operation([input])
    }
    keeps_encoding = True

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        super().plan(planner, step, operation)
        before, after = (planner.graph.forms[number] for number in (step.inputs[0], step.output))
        leads = before.shape[2:] == (1, 1) and planner.kinds_of_readers(step.output) == {"linear"}
        require(leads, "it does not lead from global pooling to Linear layers alone")
        require(after.shape == before.shape[:2], "it does not keep the batch")

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        return wiring.repeat(step.nodes[0], inputs[0])
