"""Turns a stack's layers and dropout into the operator's arguments, for every module we have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _operators, _tracing
from ._cells import Cell, wide_dtype
from ._invocation import Invocation
from ._rows import Rows
from ._steps import run_in_steps

State = tuple[Tensor, Tensor]


class Direction(NamedTuple):
    """One direction of one layer."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    reverse: bool
    weight_hr: Tensor | None = None  # If one direction has it, all have.


class Dropout(NamedTuple):
    """The dropout of the first few layers' outputs."""

    keep: Tensor  # bool [layers, steps, batch, size]
    scales: list[float]


def invocation(
    cell: Cell,
    layers: Sequence[Sequence[Direction]],
    input: Tensor,
    state: Sequence[Tensor] | None,
    rows: Rows,
    masks: Tensor | None = None,
    dropout: Dropout | None = None,
    resets: Tensor | None = None,
    follows_matmul: bool = False,
) -> Invocation:
    """`masks` is what `draw_masks` gave, and a `state` of None is zeros.

    With `follows_matmul`, TF32 follows the setting for `nn.Linear`, and not that for `nn.LSTM`.
    """
    directions = [direction for layer in layers for direction in layer]
    has_bias_ih = any([direction.bias_ih is not None for direction in directions])  # noqa: C419
    has_bias_hh = any([direction.bias_hh is not None for direction in directions])  # noqa: C419
    weights = []
    for weight_ih, weight_hh, bias_ih, bias_hh, _, weight_hr in directions:
        weights += [weight_ih, weight_hh]
        if has_bias_ih:
            weights.append(weight_ih.new_zeros(len(weight_ih)) if bias_ih is None else bias_ih)
        if has_bias_hh:
            weights.append(weight_hh.new_zeros(len(weight_hh)) if bias_hh is None else bias_hh)
        if weight_hr is not None:
            weights.append(weight_hr)
    return Invocation(
        input=input,
        weights=weights,
        h_0=None if state is None else state[0],
        c_0=None if state is None or len(state) < 2 else state[1],
        lengths=rows.lengths,
        starts=rows.starts,
        resets=resets,
        masks=masks,
        keep=None if dropout is None else dropout.keep,
        scales=[] if dropout is None else dropout.scales,
        longest=rows.longest,
        cell=cell.name,
        ways=len(layers[0]),
        reverse=[int(direction.reverse) for direction in directions],
        has_bias_ih=has_bias_ih,
        has_bias_hh=has_bias_hh,
        has_weight_hr=directions[0].weight_hr is not None,
        follows_matmul=follows_matmul,
        dtype=_tracing.autocast_dtype(input),
    )


def run_stack(cell: Cell, *arguments: Any, **options: Any) -> tuple[Tensor, Any]:
    """Takes what `invocation` does. Returns the output, and a tuple of the final state's parts."""
    call = invocation(cell, *arguments, **options)
    results = run_in_steps(call) if _tracing.needs_plain_operations() else _operators.run(call)
    return results[0], tuple(results[1 : 1 + len(cell.states)])


def scale_for(probability: float) -> float:
    return 1 / (1 - probability) if probability < 1 else 0.0


def draw_masks(like: Tensor, batch: int, size: int, probabilities: list[float]) -> Tensor | None:
    """A scaled [batch, size] dropout mask for each probability, stacked; None if all are zero."""
    if not any(probabilities):
        return None
    ones = like.new_ones(len(probabilities), batch, size, dtype=wide_dtype(like.dtype))
    if all(p == probabilities[0] for p in probabilities):
        return F.dropout(ones, probabilities[0])
    return torch.stack([F.dropout(one, p) for one, p in zip(ones, probabilities, strict=True)])


def dropout_by(
    masks: Tensor | None, probability: float, input: Tensor, rows: Rows
) -> Dropout | None:
    """The dropout that multiplies every token by its row of each layer's mask."""
    if masks is None:
        return None
    return Dropout(rows.spread(masks != 0, input), [scale_for(probability)] * masks.shape[0])


def variational_dropout(sequence: Tensor, rows: Rows, probability: float) -> Tensor:
    """Dropout with one mask for each row, held over time."""
    masks = draw_masks(sequence, rows.count(sequence), sequence.shape[2], [probability])
    # Narrowing the mask first would round its scale, and so bias every value the same way.
    return (
        sequence
        if masks is None
        else (sequence * rows.spread(masks, sequence)[0]).to(sequence.dtype)
    )
