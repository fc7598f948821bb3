"""The pointwise activations."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from .._graphs.graph import Node
from .._plan import Step
from ._rule import Operation, Rule, require, require_known
from .add import Requantize

if TYPE_CHECKING:
    from .._planning import Planner


def _clamp(input: Any, min: Any = None, max: Any = None) -> Operation:
    plain = isinstance(min, (int, float)) and isinstance(max, (int, float, type(None)))
    require(plain and min == 0 and max in (None, 6), "its bounds are not those of ReLU or ReLU6")
    return Operation([input], activation="relu" if max is None else "relu6")


def _hardtanh(input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Operation:
    return _clamp(input, min_val, max_val)


_WITHOUT_OPTIONS = "relu", "relu6", "hardsigmoid", "hardswish", "sigmoid", "tanh", "silu", "mish"


def _plain(name: str) -> Callable[..., Operation]:
    return lambda input, inplace=False: Operation([input], activation=name)


def _gelu(input: Any, approximate: str = "none") -> Operation:
    return Operation([input], activation="gelu" if approximate == "none" else "gelu_tanh")


def _leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Operation:
    is_number = isinstance(negative_slope, (int, float)) and abs(negative_slope) < 1e38
    require(is_number, "its slope is not a finite number")
    return Operation([input], {"negative_slope": float(negative_slope)}, activation="leaky_relu")


def _prelu(input: Any, weight: Any) -> Operation:
    require_known("its slopes are computed per call", weight)
    require(isinstance(weight, Tensor) and weight.isfinite().all(), "its slopes are not finite")
    return Operation([input], constants={"negative_slope": weight}, activation="prelu")


class ActivationRule(Rule):
    kind = "activation"
    readers: ClassVar = {
        "hardtanh": _hardtanh,
        "clamp clip clamp_min": _clamp,
        "gelu": _gelu,
        "leaky_relu": _leaky_relu,
        "prelu": _prelu,
        **{name: _plain(name) for name in _WITHOUT_OPTIONS},
    }
    layer = Requantize
    ranks = 2, 3, 4, 5
    keeps_gains = True

    def spelled(self, planner: "Planner", first: Node) -> tuple[list[int], Operation] | None:
        """Finds `x * x.sigmoid()`."""
        gate, found = planner.peek(first), planner.following(first.number, "gate")
        if not (gate and found and gate.activation == "sigmoid") or first.changes:
            return None
        is_silu = {*found[1].inputs} == {*gate.inputs, first.number}
        return (
            ([first.number, *found[0]], Operation(gate.inputs, activation="silu"))
            if is_silu
            else None
        )

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        super().plan(planner, step, operation)
        require(not operation.constants, "it is not the only reader of an int8 convolution")

    def needs_a_reader(self, step: Step) -> bool:
        return step.is_curved
