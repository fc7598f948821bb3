"""What a rule says: what it matches, how its tensors are encoded, and what it builds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from .._graphs.graph import Form
from .._graphs.templates import Ref, refs_in
from .._layers import Layer
from .._plan import Step

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring


@dataclass
class Operation:
    """A recognised call. A Ref among the `options` is a size that is computed at run time."""

    inputs: list[Any]
    options: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)  # These are folded into weights.
    activation: str | None = None
    kind: str = ""


class Unsupported(Exception):
    """Says why a node has to stay float."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def require_known(reason: str, *values: Any) -> None:
    require(not refs_in(values), reason)


class Rule:
    """A kind of layer. By default it has no weights, and is 8-bit only if all its inputs are."""

    kind: ClassVar[str]  # Checkpoints hold it.
    # A reader takes a function's arguments: a Ref for a tensor, or the tensor if it is a constant.
    # A key lists the functions' names, without underscores at their ends.
    readers: ClassVar[dict[str, Callable[..., Operation]]]
    layer: ClassVar[type[Layer]]
    rank: ClassVar[int] = 4  # of its inputs
    keeps_encoding: ClassVar[bool] = False  # It moves or picks values, and never writes float.
    keeps_gains: ClassVar[bool] = False  # Scaling a channel of the inputs scales the output's.

    def check(self, forms: list[Form], operation: Operation) -> None:
        """Raises Unsupported if the call can be neither a step nor a part of one."""

    def plan(self, planner: "Planner", step: Step) -> None:
        """Fuses what it can into the step, or raises Unsupported."""
        require(all(map(planner.is_bytes, step.inputs)), "its input is float")

    def byte_inputs(self, step: Step) -> list[int]:
        """Returns the inputs that must be 8-bit. Any later one may be either 8-bit or float."""
        return step.inputs

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        """Adds the step's calls to a program. `output` has `out_dtype` if it writes float."""
        encodings = wiring.plan.encodings
        written = None if step.writes_float else encodings[step.output]
        layer = self.layer([encodings[n] for n in step.inputs], written, step.activation)
        return wiring.call(layer, *inputs, **step.options, **output)


class WeightedRule(Rule):
    """A kind of layer that runs as an int8 convolution. Its constants are `weight` and `bias`."""

    def byte_inputs(self, step: Step) -> list[int]:
        return step.inputs[:1]

    def geometry(self, step: Step) -> dict[str, Any]:
        """Returns the convolution's stride, padding, dilation and groups, or none of them."""
        return {}

    def filters(self, step_options: dict[str, Any], weight: Tensor) -> Tensor:
        """Returns the convolution's weight. Each output channel may have several filters.

        If so, filter `i` belongs to channel `i % channels`.
        """
        return weight

    def float_weights(
        self, step_options: Any, filters: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Undoes `filters`, and returns the float layer's bias too."""
        return filters, bias

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        return wiring.call_module(step.name, *inputs, **output)


def weights(weight: Any, bias: Any) -> dict[str, Any]:
    require_known("its weights are computed per call", weight, bias)
    return {"weight": weight, "bias": bias}
