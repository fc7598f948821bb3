"""Conv2d, with the batch norm, the sum and the activation that follow it."""

from typing import TYPE_CHECKING, Any, ClassVar

from .._plan import Step
from ._rule import Operation, WeightedRule, require_known, weights

if TYPE_CHECKING:
    from .._planning import Planner


def read_convolution(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Operation:
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    constants = weights(weight, bias)
    require_known("its stride, padding, dilation or groups are computed per call", geometry)
    for name, value in geometry.items():
        if isinstance(value, (list, tuple)):
            geometry[name] = tuple(value) * (2 // len(value))
    return Operation([input], geometry, constants)


class ConvolutionRule(WeightedRule):
    kind = "conv"
    readers: ClassVar = {"conv2d": read_convolution}

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        self.fuse_scalings(planner, step)
        self.fuse_ending(planner, step)

    def geometry(self, step: Step) -> dict[str, Any]:
        return {name: step.options[name] for name in ("stride", "padding", "dilation", "groups")}
