"""Parts of a tensor's channels. They are views, so nothing is copied."""

from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar

from .._graphs.graph import Form
from .._graphs.templates import Ref
from .._plan import Step
from ._rule import Operation, Rule, require

if TYPE_CHECKING:
    from .._wiring import Wiring

_NOT_CHANNELS = "it does not cut the channels alone"


def _cut(input: Any, sizes: Any, dim: Any = 0) -> Operation:
    require(dim in (1, -3), _NOT_CHANNELS)
    return Operation([input], {"parts": None})


def _narrow(input: Any, dim: Any, start: Any, length: Any) -> Operation:
    require(dim in (1, -3), _NOT_CHANNELS)
    return Operation([input])


def _index(input: Any, index: Any) -> Operation:
    require(isinstance(index, tuple) and len(index) > 1, _NOT_CHANNELS)
    channels, others = index[1], [index[0], *(each for each in index[2:] if each is not ...)]
    is_range = isinstance(channels, slice) and channels.step in (None, 1)
    require(is_range and all(type(x) is slice and x == slice(None) for x in others), _NOT_CHANNELS)
    return Operation([input])


class SplitRule(Rule):
    kind = "split"
    readers: ClassVar = {
        "chunk": lambda input, chunks, dim=0: _cut(input, chunks, dim),
        "split": lambda input, split_size_or_sections, dim=0: _cut(input, None, dim),
        "split_with_sizes": _cut,
        "narrow": _narrow,
        "getitem": _index,
    }
    keeps_encoding = True

    def check(self, forms: dict[int, Form], operation: Operation) -> None:
        require(
            all(0 not in forms[number].shape for number in operation.results), "a part is empty"
        )
        if "parts" in operation.options:
            operation.options["parts"] = tuple(operation.results)

    def needs_a_reader(self, step: Step) -> bool:
        return True

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Any:
        if "parts" not in step.options:
            return wiring.repeat(step.nodes[0], inputs[0])
        # A convolution has fixed the number of channels.
        sizes = [wiring.plan.graph.forms[number].shape[1] for number in step.outputs]
        places = zip(accumulate(sizes, initial=0), sizes, strict=False)
        return [wiring.call(".narrow", inputs[0], 1, *place, is_ours=True) for place in places]
