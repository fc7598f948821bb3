"""Repeats a step over a sequence: in Python, or as one node of an exported graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from . import _onnx, _tracing

# Takes the state's parts, one slice of each sequence and the constants. Returns the next state's.
Step = Callable[..., Sequence[Any]]


def scan(
    step: Step, state: Sequence[Tensor], sequences: Sequence[Tensor], constants: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Returns the final state's parts, and then its first part at every step."""
    if torch.compiler.is_exporting():
        return _exported(step, state, sequences, constants)
    if _tracing.is_onnx():
        return _TracedScan.apply(step, len(state), len(sequences), *state, *sequences, *constants)
    return _loop(step, state, sequences, constants)


def _exported(
    step: Step, state: Sequence[Tensor], sequences: Sequence[Tensor], constants: Sequence[Tensor]
) -> Sequence[Tensor]:
    def body(*values: Tensor) -> list[Tensor]:
        new = step(*values)
        return [*new, new[0].clone()]  # No two of its results may share memory.

    def nested_body(parts: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        *new, output = body(*parts, *slices, *constants)
        return new, output

    initial = [part.clone(memory_format=torch.contiguous_format) for part in state]
    if torch.compiler.is_dynamo_compiling():  # A strict export takes only the operator's wrapper.
        final, outputs = torch_private.scan(nested_body, initial, list(sequences))
        return *final, outputs
    return torch_private.scan_operator(body, initial, list(sequences), tuple(constants))


def _loop(
    step: Step, state: Sequence[Tensor], sequences: Sequence[Tensor], constants: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    outputs = [state[0]]  # It gives the result its shape, even if there are no steps.
    for slices in zip(*[sequence.unbind() for sequence in sequences], strict=True):
        state = step(*state, *slices, *constants)
        outputs.append(state[0])
    return *state, torch.stack(outputs)[1:]


def _split(values: Sequence[Any], states: int, sequences: int) -> tuple[Any, Any, Any]:
    return values[:states], values[states : states + sequences], values[states + sequences :]


class _TracedScan(torch.autograd.Function):
    """The loop as one node, which the TorchScript-based ONNX exporter replaces by `symbolic`'s."""

    @staticmethod
    def forward(ctx: Any, step: Step, states: int, sequences: int, *values: Tensor) -> Any:
        return _loop(step, *_split(values, states, sequences))

    @staticmethod
    def symbolic(graph: Any, step: Step, states: int, sequences: int, *values: Any) -> Any:
        return _onnx.add_scan(graph, step, *_split(values, states, sequences))
