"""Runs the layers of a stack, for our three modules and for every drop-in."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ._cells import wide_dtype
from ._operators import ForwardArguments, needs_saving, run_directions
from ._rows import Rows
from ._tracing import autocast_dtype

State = tuple[Tensor, Tensor]


class Direction(NamedTuple):
    """One direction of one layer."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    reverse: bool


class Stack:
    """One call of a stack. It gives each layer its state and mask, and keeps the final states.

    Args:
        rows: how each layer's input and output are laid out.
        hx: h_0 and c_0, each [layers * directions, batch, hidden], or None for zeros.
        masks: what `draw_masks` gave.
        mask_output: whether each mask also multiplies its direction's output.
    """

    def __init__(
        self,
        rows: Rows,
        hx: State | None,
        masks: Tensor | None,
        *,
        highway: bool,
        mask_output: bool = False,
    ) -> None:
        self._rows = rows
        # The gradient of one unbind takes one launch, where each index would take three.
        self._initial = (
            None if hx is None else list(zip(hx[0].unbind(), hx[1].unbind(), strict=True))
        )
        self._masks = None if masks is None else masks.unbind()
        self._highway = highway
        self._mask_output = mask_output
        self._final_h: list[Tensor] = []
        self._final_c: list[Tensor] = []

    def run_layer(self, input: Tensor, directions: Sequence[Direction]) -> Tensor:
        """Runs the next layer's one or two directions."""
        autocast = autocast_dtype(input)
        if autocast is not None:
            input = cast(input, autocast)
        rows, calls = self._rows, []
        for index, (*parameters, reverse) in enumerate(directions, len(self._final_h)):
            state = (None, None) if self._initial is None else self._initial[index]
            tensors: list[Any] = [input, *parameters, *state]
            if autocast is not None:
                tensors = [cast(tensor, autocast) for tensor in tensors]
            call = ForwardArguments(  # type: ignore[misc]
                *tensors,
                lengths=rows.lengths,
                mask=None if self._masks is None else self._masks[index],
                highway=self._highway,
                reverse=reverse,
                save=needs_saving(*tensors),
                starts=rows.starts,
                longest=rows.longest,
            )
            calls.append(call)
        outputs = []
        for (output, h_n, c_n), call in zip(run_directions(calls, rows), calls, strict=True):
            outputs.append(rows.masked(output, call.mask) if self._mask_output else output)
            self._final_h.append(h_n)
            self._final_c.append(c_n)
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def final_state(self) -> State:
        return torch.stack(self._final_h), torch.stack(self._final_c)


def draw_masks(like: Tensor, batch: int, size: int, probabilities: list[float]) -> Tensor | None:
    """A scaled [batch, size] dropout mask for each probability, stacked; None if all are zero."""
    if not any(probabilities):
        return None
    ones = like.new_ones(len(probabilities), batch, size, dtype=wide_dtype(like.dtype))
    if all(p == probabilities[0] for p in probabilities):
        return F.dropout(ones, probabilities[0])
    return torch.stack([F.dropout(one, p) for one, p in zip(ones, probabilities, strict=True)])


def masks_for(rows: Rows, sequence: Tensor, size: int, probabilities: list[float]) -> Tensor | None:
    """Like `draw_masks`. The segments of a row that resets have cut share its mask."""
    if rows.origins is None:
        return draw_masks(sequence, rows.count(sequence), size, probabilities)
    masks = draw_masks(sequence, rows.uncut, size, probabilities)
    return None if masks is None else masks.index_select(1, rows.origins)


def variational_dropout(sequence: Tensor, rows: Rows, probability: float) -> Tensor:
    """Dropout with one mask for each row, held over time."""
    masks = masks_for(rows, sequence, sequence.shape[2], [probability])
    return rows.masked(sequence, None if masks is None else masks[0])


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """Casts as autocast does: float64 and integer tensors are left alone."""
    if tensor is None or tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype)
