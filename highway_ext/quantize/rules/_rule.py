"""What a rule says: what it matches, how its tensors are encoded, and what it builds."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from .._graphs.graph import Form, Node
from .._graphs.templates import Ref, refs_in
from .._layers import Layer
from .._plan import Step

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring

# The fewest products for each value of a float input that make up for quantizing it.
_PRODUCTS, _PRODUCTS_IF_FUSED = 512, 32


@dataclass
class Operation:
    """A recognised call. A Ref among the `options` is a size that is computed at run time."""

    inputs: list[Any]
    options: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)  # These are folded into weights.
    activation: str | None = None
    kind: str = ""
    results: list[int] = field(default_factory=list)


class Unsupported(Exception):
    """Says why a node has to stay float."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def require_known(reason: str, *values: Any) -> None:
    require(not refs_in(values), reason)


def require_images(planner: "Planner", numbers: list[int]) -> None:
    require(all(map(planner.is_bytes, numbers)), "its input is float")
    require(
        all(len(planner.graph.forms[n].shape) == 4 for n in numbers),
        "its input does not have 4 dimensions",
    )


def dims_given_to(node: Node) -> tuple[Any, ...]:
    """Returns the arguments of `permute` or `transpose`, in a sequence or not."""
    return tuple(
        d for arg in node.args[1:] for d in (arg if isinstance(arg, (list, tuple)) else [arg])
    )


def has_no_constants(operation: Operation) -> bool:
    return not operation.constants


class Rule:
    """A kind of layer. By default it has no weights, and is 8-bit only if all its inputs are."""

    kind: ClassVar[str]  # Checkpoints hold it.
    # A reader takes a function's arguments: a Ref for a tensor, or the tensor if it is a constant.
    # A key lists the functions' names, without underscores at their ends.
    readers: ClassVar[dict[str, Callable[..., Operation]]]
    layer: ClassVar[type[Layer]]
    ranks: ClassVar[tuple[int, ...]] = (4,)  # of its inputs
    keeps_encoding: ClassVar[bool] = False  # It moves or picks values, and never writes float.
    keeps_gains: ClassVar[bool] = False  # Scaling a channel of the inputs scales the output's.

    def check(self, forms: dict[int, Form], operation: Operation) -> None:
        """Raises Unsupported if the call can be neither a step nor a part of one."""

    def spelled(self, planner: "Planner", first: Node) -> tuple[list[int], Operation] | None:
        """Finds the layer if it is spelled as several calls, from `first` on, and returns them."""
        return None

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        """Fuses what it can into the step, or raises Unsupported."""
        require_images(planner, step.inputs)

    def needs_a_reader(self, step: Step) -> bool:
        """Whether the step pays only if another reads it, since its input is rounded for it."""
        return False

    def step_inputs(self, step: Step) -> list[int]:
        """Returns the inputs that it reads as bytes if a step writes them. The rest are float."""
        return step.inputs

    def byte_inputs(self, step: Step) -> list[int]:
        """Returns the inputs that must be 8-bit. Any later one may be either 8-bit or float."""
        return step.inputs

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Any:
        """Adds the step's calls to a program, and returns the Ref of its result, or a list of them.

        `output` has `out_dtype` if it writes float.
        """
        return wiring.call(self.layer_for(wiring, step), *inputs, **step.options, **output)

    def layer_for(self, wiring: "Wiring", step: Step) -> Layer:
        encodings = [wiring.plan.encodings[number] for number in self.step_inputs(step)]
        return self.layer(encodings, wiring.encoding_of(step), step.activation)


class WeightedRule(Rule):
    """A kind of layer that runs as an int8 convolution. Its constants are `weight` and `bias`."""

    def byte_inputs(self, step: Step) -> list[int]:
        return step.inputs[:1]

    def fuse_scalings(self, planner: "Planner", step: Step) -> None:
        rank = len(planner.graph.forms[step.output].shape)
        axis = rank - 1 if step.has_tokens else 1
        while planner.fuse(step, "scaling", lambda scaling: axis in scaling.constants["axes"]):
            pass

    def fuse_activation(self, planner: "Planner", step: Step) -> Operation | None:
        def suits(activation: Operation) -> bool:
            """PReLU's slopes run along the second dimension."""
            return not step.has_tokens or all(x.numel() == 1 for x in activation.constants.values())

        return planner.fuse(step, "activation", suits)

    def fuse_ending(self, planner: "Planner", step: Step) -> None:
        """Fuses a sum and an activation, in either order."""
        if planner.fuse(step, "add"):
            self.fuse_activation(planner, step)
            return
        found = self.fuse_activation(planner, step) and planner.following(step.output, "add")
        # A sum that has an activation of its own is better as a step of its own.
        if (
            found
            and not planner.following(found[0][-1], "activation")
            and planner.fuse(step, "add")
        ):
            step.options["residual_last"] = True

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


def require_gain(planner: "Planner", step: Step) -> None:
    """Refuses a layer on tokens or a sequence whose crossings would cost more than it saves.

    The float layer would read and write its tensors again for an activation or a sum. Without
    either, only the quicker products pay for quantizing the input.
    """
    filters = step.options["filters"]
    products = filters[0] * math.prod(filters[2:]) // step.options.get("groups", 1)
    least = _PRODUCTS_IF_FUSED if step.activation or step.inputs[1:] else _PRODUCTS
    require(
        products >= least or planner.is_quantized(step.inputs[0]),
        "it is too small to pay for its crossings",
    )
