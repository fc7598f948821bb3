"""A gain and a shift for each channel, which fold into the convolution before them.

That is a batch norm, or arithmetic with constants, which is how a frozen batch norm is written.
"""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from .._graphs.graph import Form
from .._graphs.templates import Ref
from .._plan import Step
from ._rule import Operation, Rule, Unsupported, require, require_known

if TYPE_CHECKING:
    from .._planning import Planner


def _scaling(input: Any, gain: Any = 1, shift: Any = 0) -> Operation:
    return Operation([input], constants={"gain": gain, "shift": shift})


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = None,
    eps: float = 1e-5,
) -> Operation:
    require_known("its weights are computed per call", running_mean, running_var, weight, bias)
    require(running_mean is not None and not training, "it uses each batch's own statistics")
    gain = (running_var.double() + eps).rsqrt() * (1 if weight is None else weight)
    return _scaling(input, gain, (0 if bias is None else bias) - running_mean * gain)


def _for_each_channel(constant: Any) -> Any:
    require_known("it has no 8-bit form", constant)
    if not isinstance(constant, Tensor):
        return constant
    shape = [1] * (4 - constant.dim()) + list(constant.shape)
    require(shape[:1] + shape[2:] == [1, 1, 1], "an operand is a constant")
    return constant.flatten().to(torch.float64)


def _ordered(first: Any, second: Any) -> tuple[Any, Any]:
    """Returns the tensor of an operation that commutes, and then its constant."""
    input, constant = (first, second) if isinstance(first, Ref) else (second, first)
    return input, _for_each_channel(constant)


def _add(input: Any, other: Any) -> Operation:
    input, shift = _ordered(input, other)
    return _scaling(input, shift=shift)


def _divide(input: Any, other: Any) -> Operation:
    divisor = _for_each_channel(other)
    require(torch.as_tensor(divisor).ne(0).all(), "it divides by zero")
    return _scaling(input, 1 / divisor)


class ScalingRule(Rule):
    kind = "scaling"
    readers: ClassVar = {
        "batch_norm": _batch_norm,
        "add radd iadd": _add,
        "sub isub": lambda input, other: _scaling(input, shift=-_for_each_channel(other)),
        "mul rmul imul": lambda input, other: _scaling(*_ordered(input, other)),
        "div truediv idiv itruediv": _divide,
    }

    def check(self, forms: list[Form], operation: Operation) -> None:
        values = [torch.as_tensor(value) for value in operation.constants.values()]
        require(all(value.numel() in (1, forms[0].shape[1]) for value in values), "it broadcasts")
        require(all(value.isfinite().all() for value in values), "its constants are not finite")

    def plan(self, planner: "Planner", step: Step) -> None:
        raise Unsupported("it is not the only reader of an int8 convolution")
