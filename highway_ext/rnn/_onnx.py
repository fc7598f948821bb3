"""Writes a step as the body of an ONNX `Scan`, for the TorchScript-based exporter."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_FIRST_OPSET_WITH_NUM_OUTPUTS = 18


class Value:
    """A value in the body. It has the Tensor methods that a step uses, and each adds a node."""

    def __init__(self, body: Any, opset: int, value: Any) -> None:
        self._body, self._opset, self.value = body, opset, value

    def _add_node(self, kind: str, *inputs: "Value", outputs: int = 1) -> Any:
        values = [input.value for input in inputs]
        return self._body.insertNode(self._body.create(f"onnx::{kind}", values, outputs))

    def apply(self, kind: str, *inputs: "Value") -> "Value":
        return Value(self._body, self._opset, self._add_node(kind, *inputs).output())

    def __add__(self, other: "Value") -> "Value":
        return self.apply("Add", self, other)

    def __sub__(self, other: "Value") -> "Value":
        return self.apply("Sub", self, other)

    def __mul__(self, other: "Value") -> "Value":
        return self.apply("Mul", self, other)

    def __matmul__(self, other: "Value") -> "Value":
        return self.apply("MatMul", self, other)

    def __neg__(self) -> "Value":
        return self.apply("Neg", self)

    def sigmoid(self) -> "Value":
        return self.apply("Sigmoid", self)

    def tanh(self) -> "Value":
        return self.apply("Tanh", self)

    def where(self, condition: "Value", other: "Value") -> "Value":
        return self.apply("Where", condition, self, other)

    def chunk(self, chunks: int, dim: int) -> list["Value"]:
        node = self._add_node("Split", self, outputs=chunks).i_("axis", dim)
        if self._opset >= _FIRST_OPSET_WITH_NUM_OUTPUTS:
            node.i_("num_outputs", chunks)
        return [Value(self._body, self._opset, value) for value in node.outputs()]


def add_scan(
    graph: Any,
    step: Callable[..., Sequence[Value]],
    state: Sequence[Any],
    sequences: Sequence[Any],
    constants: Sequence[Any],
) -> tuple[Any, ...]:
    """Adds what `_scan.scan` computes to the exporter's graph."""
    body = torch.Graph()

    def inputs_for(values: Sequence[Any], dropped: int = 0) -> list[Value]:
        inputs = [body.addInput(f"scanned_{value.unique()}_{dropped}") for value in values]
        for input, value in zip(inputs, values, strict=True):
            input.setType(value.type().with_sizes(None))
        return [Value(body, graph.opset, input) for input in inputs]

    # This exporter gives a body no way to name an outer value, so constants travel as state.
    parts, carried, slices = inputs_for(state), inputs_for(constants), inputs_for(sequences, 1)
    new = step(*parts, *slices, *carried)
    results = [*new, *(each.apply("Identity", each) for each in [*carried, new[0]])]
    for result, like in zip(results, [*parts, *carried, parts[0]], strict=True):
        body.registerOutput(result.value.setType(like.value.type()))

    inputs = *state, *constants, *sequences
    outputs = graph.op(
        "Scan", *inputs, body_g=body, num_scan_inputs_i=len(sequences), outputs=len(results)
    )
    # Otherwise the exporter gives them the example's sizes, and folds those into what follows.
    final = [_like(out, part, 1) for out, part in zip(outputs, state, strict=False)]
    return *final, _like(outputs[-1], state[0], 2)


def _like(value: Any, part: Any, free: int) -> Any:
    """Gives it the dtype and the features of a part of the state, after `free` unknown sizes."""
    features = (part.type().varyingSizes() or [None])[-1]
    return value.setType(part.type().with_sizes([*[None] * free, features]))
