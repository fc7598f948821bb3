"""A layer norm that only 8-bit layers read. It writes their input, in the place of a crossing.

Between two permutations, as ConvNeXt has it, it normalises the channels of images.
"""

from typing import TYPE_CHECKING, Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from ..._core.stored import stored_as
from ...int8 import _layers
from .. import _onnx
from .._graphs.functions import label_of
from .._graphs.graph import Form, Node
from .._graphs.templates import Ref
from .._layers import Layer, as_images, shaped_like
from .._plan import Step
from ._rule import Operation, Rule, dims_given_to, require, weights

if TYPE_CHECKING:
    from .._planning import Planner
    from .._wiring import Wiring

_RUN = 8  # The kernel takes this many channels at a time.


@stored_as("LayerNorm")
class LayerNorm(Layer):
    def forward(self, x: Tensor, weight: Any, bias: Any, eps: float, tokens: bool) -> Tensor:
        weight, bias = (
            each if each is None or each.dtype == x.dtype else each.to(x.dtype)
            for each in (weight, bias)
        )
        images = _layers.layer_norm(as_images(x, tokens), weight, bias, eps, self._written(None))
        return shaped_like(images, x, tokens)

    def in_onnx(self, x: Tensor, weight: Any, bias: Any, eps: float, tokens: bool) -> Tensor:  # type: ignore[override]
        x = x if tokens else x.permute(0, 2, 3, 1)
        x = F.layer_norm(x, [int(x.shape[-1])], weight, bias, eps)
        return _onnx.quantized(
            x if tokens else x.permute(0, 3, 1, 2), *_onnx.operands_of(self._written(None))
        )


def _arguments(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> dict[str, Any]:
    return {"weight": weight, "bias": bias, "eps": eps}


def _read(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Operation:
    require(
        isinstance(normalized_shape, (list, tuple)) and len(normalized_shape) == 1,
        "it normalises several dimensions",
    )
    return Operation([input], {"tokens": True}, weights(weight, bias))


def _permutes(node: Node | None, *dims: int) -> bool:
    return (
        node is not None
        and node.op == "call"
        and label_of(node.target) == "permute"
        and dims_given_to(node) == dims
    )


class LayerNormRule(Rule):
    kind = "layer_norm"
    readers: ClassVar = {"layer_norm": _read}
    ranks = 3, 4, 5

    def check(self, forms: dict[int, Form], operation: Operation) -> None:
        require(
            forms[operation.inputs[0]].shape[-1] % _RUN == 0,
            f"its channels are not a multiple of {_RUN}",
        )

    def spelled(self, planner: "Planner", first: Node) -> tuple[list[int], Operation] | None:
        found = planner.following(first.number, self.kind) if _permutes(first, 0, 2, 3, 1) else None
        last = found and planner.only_reader(found[0][0])
        if not (found and last and _permutes(last, 0, 3, 1, 2)):
            return None
        nodes = [first.number, *found[0], last.number]
        return (nodes, Operation(first.reads[:1])) if planner.are_fusable(nodes) else None

    def plan(self, planner: "Planner", step: Step, operation: Operation) -> None:
        wanted = {"linear" if step.has_tokens else "conv"}
        require(planner.kinds_of_readers(step.output) == wanted, "float code reads it")

    def needs_a_reader(self, step: Step) -> bool:
        return True

    def step_inputs(self, step: Step) -> list[int]:
        return []

    byte_inputs = step_inputs

    def wire(self, wiring: "Wiring", step: Step, inputs: list[Ref], **output: Any) -> Ref:
        arguments = wiring.arguments_of(step.nodes[len(step.nodes) // 2], _arguments)
        return wiring.call(
            LayerNorm([], wiring.encoding_of(step)), *inputs, **arguments, tokens=step.has_tokens
        )
