"""`contiguous`, which changes no value, and so has nothing to do to an 8-bit tensor."""

from typing import TYPE_CHECKING, Any, ClassVar

from .._graphs.templates import Ref
from .._plan import Step
from ._rule import Operation, Rule

if TYPE_CHECKING:
    from .._wiring import Wiring


class ContiguousRule(Rule):
    kind = "contiguous"
    readers: ClassVar = {"contiguous": lambda input, memory_format=None: Operation([input])}
    keeps_encoding = keeps_gains = True

    def needs_a_reader(self, step: Step) -> bool:
        return True

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        return inputs[0]
