"""The arguments of the recurrent operators. csrc/rnn/stack.h has their shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.operators import as_dtype


class Invocation(NamedTuple):
    """One call of a whole stack."""

    input: Tensor
    weights: list[Tensor]
    h_0: Tensor | None
    c_0: Tensor | None
    lengths: Tensor | None
    starts: Tensor | None
    resets: Tensor | None
    masks: Tensor | None
    keep: Tensor | None
    scales: list[float]
    longest: int
    cell: str
    ways: int
    reverse: list[int]
    has_bias_ih: bool
    has_bias_hh: bool
    has_weight_hr: bool
    follows_matmul: bool
    dtype: torch.dtype | int | None  # autocast's

    def sources(self) -> list[Any]:
        """The tensors that have gradients, in the order of `Incoming.wanted`."""
        return [self.input, self.h_0, self.c_0, *self.weights]

    def with_sources(self, sources: Sequence[Any]) -> "Invocation":
        input, h_0, c_0, *weights = sources
        return self._replace(input=input, h_0=h_0, c_0=c_0, weights=weights)

    def result_dtype(self) -> torch.dtype:
        if self.dtype is None or self.input.dtype == torch.float64:
            return self.input.dtype
        return as_dtype(self.dtype)

    def state_shapes(self) -> list[tuple[int, int, int]]:
        """Those of h and of c."""
        batch = self.input.shape[1] if self.starts is None else self.starts.shape[0]
        weights = self.weights[1], self.weights[-1 if self.has_weight_hr else 1]
        return [(len(self.reverse), batch, weight.shape[1]) for weight in weights]


class Incoming(NamedTuple):
    """What `rnn_backward` takes after an Invocation."""

    grad_output: Tensor | None
    grad_h_n: Tensor | None
    grad_c_n: Tensor | None
    output: Tensor | None
    saved: Tensor
    wanted: list[int]
    changed: str  # the parts of the initial state that were changed in place, if any

    def grads(self) -> list[Tensor | None]:
        return [self.grad_output, self.grad_h_n, self.grad_c_n]


def split_arguments(arguments: Sequence[Any]) -> tuple[Invocation, Sequence[Any]]:
    count = len(Invocation._fields)
    return Invocation(*arguments[:count]), arguments[count:]
