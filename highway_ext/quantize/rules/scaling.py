"""A gain and a shift for each channel, which fold into the convolution before them.

That is a batch norm, or arithmetic with constants, which is how a frozen batch norm is written.
Where there is no such convolution, a batch norm or a product with one number is a layer of its own.
"""

from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ...int8._arguments import FLOATS
from .._graphs.graph import Form
from .._graphs.templates import Ref
from .._plan import Step
from ._rule import Operation, has_no_constants, require, require_images, require_known
from .add import Requantize
from .cat import CatRule, is_norm

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring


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
    operation = _scaling(input, gain, (0 if bias is None else bias) - running_mean * gain)
    operation.constants["by_channel"] = True
    tensors = running_mean, running_var, weight, bias
    if running_mean.dtype in FLOATS and {x.dtype for x in tensors if x is not None} == {
        running_mean.dtype
    }:
        operation.constants["is_norm"] = True
    return operation


def _for_each_channel(constant: Any) -> Any:
    require_known("it has no 8-bit form", constant)
    if not isinstance(constant, Tensor):
        return constant
    return constant.to(torch.float64)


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


class ScalingRule(CatRule):
    kind = "scaling"
    readers: ClassVar = {
        "batch_norm": _batch_norm,
        "add radd iadd": _add,
        "sub isub": lambda input, other: _scaling(input, shift=-_for_each_channel(other)),
        "mul rmul imul": lambda input, other: _scaling(*_ordered(input, other)),
        "div truediv idiv itruediv": _divide,
    }
    ranks = 2, 3, 4, 5

    def check(self, forms: dict[int, Form], operation: Operation) -> None:
        """Notes as "axes" the dimensions that may be the channels'."""
        shape, constants = forms[operation.inputs[0]].shape, operation.constants
        require(forms[operation.results[0]].shape == shape, "it broadcasts")
        axes = {1, len(shape) - 1}
        for name in "gain", "shift":
            value = torch.as_tensor(constants[name])
            require(value.isfinite().all(), "its constants are not finite")
            sizes = enumerate(
                value.shape, 1 if "by_channel" in constants else len(shape) - value.dim()
            )
            axes.intersection_update(*({axis} for axis, size in sizes if size > 1))
        require(axes, "an operand is a constant")
        constants["axes"] = axes

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        gain, shift = operation.constants["gain"], operation.constants["shift"]
        is_factor = isinstance(gain, (int, float)) and isinstance(shift, int) and shift == 0
        reason = "it is not the only reader of an int8 convolution"
        require(is_norm(operation) or (is_factor and 1e-6 < gain < 1e6), reason)
        require_images(planner, step.inputs)
        if is_norm(operation):
            step.options["norm"] = 0
        else:
            step.options["factor"] = gain
            planner.fuse(step, "add", lambda add: any(map(planner.is_bytes, add.inputs)))
        planner.fuse(step, "activation", has_no_constants)

    def needs_a_reader(self, step: Step) -> bool:
        return True

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        if "norm" in step.options:
            return super().wire(wiring, step, inputs, **output)
        options = dict(step.options)
        first, *residual = (wiring.plan.encodings[number] for number in step.inputs)
        first = first._replace(scale=first.scale * options.pop("factor"))
        layer = Requantize([first, *residual], wiring.encoding_of(step), step.activation)
        return wiring.call(layer, *inputs, **options, **output)
