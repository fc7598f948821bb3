"""Concatenation of channels, with the batch norm and the activation or the shuffle that follow."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .._graphs.templates import Ref
from .._layers import Layer
from .._plan import Step
from ._rule import Operation, Rule, has_no_constants, require

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring

_NORM_TENSORS = "running_mean", "running_var", "weight", "bias"


@stored_as("Cat")
class Cat(Layer):
    def forward(
        self, *tensors: Tensor, out_dtype: torch.dtype | None = None, **options: Any
    ) -> Tensor:
        output = self._written(out_dtype)
        return _layers.cat(tensors, self.inputs, output, self.activation, **options)

    def in_floats(self, *tensors: Tensor, **options: Any) -> Tensor:
        x = torch.cat(tensors, 1) if len(tensors) > 1 else tensors[0]
        if "eps" in options:
            norm = map(options.get, _NORM_TENSORS)
            mean, variance, weight, bias = (each if each is None else each.float() for each in norm)
            x = F.batch_norm(x, mean, variance, weight, bias, eps=options["eps"])
        if "groups" in options:
            batch, channels, *size = x.shape
            x = (
                x.reshape(batch, options["groups"], channels // options["groups"], *size)
                .transpose(1, 2)
                .reshape(batch, channels, *size)
            )
        return x


def _read(tensors: Any, dim: Any = 0, *, axis: Any = None) -> Operation:
    require((dim if axis is None else axis) in (1, -3), "it does not join channels")
    return Operation(list(tensors))


def _norm_arguments(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = None,
    eps: float = 1e-5,
) -> dict[str, Any]:
    return dict(zip(_NORM_TENSORS, (running_mean, running_var, weight, bias), strict=True), eps=eps)


class CatRule(Rule):
    """The option "norm" is the place of a batch norm among a step's nodes.

    The layer reads that norm's own tensors at each call.
    """

    kind = "cat"
    readers: ClassVar[dict[str, Callable[..., Operation]]] = {"cat concat concatenate": _read}
    layer = Cat

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        # An input that a convolution would quantize anyway may as well be joined as bytes.
        suffices = any if planner.kinds_of_readers(step.output) == {"conv"} else all
        require(suffices(map(planner.is_bytes, step.inputs)), "its input is float")
        if planner.fuse(step, "scaling", is_norm):
            step.options["norm"] = 1
            planner.fuse(step, "activation", has_no_constants)
        elif shuffle := planner.fuse(step, "shuffle"):
            step.options |= shuffle.options

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        options = dict(step.options)
        if "norm" in options:
            options |= wiring.arguments_of(step.nodes[options.pop("norm")], _norm_arguments)
        return wiring.call(self.layer_for(wiring, step), *inputs, **options, **output)


def is_norm(operation: Operation) -> bool:
    return "is_norm" in operation.constants
