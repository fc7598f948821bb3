"""Runs one direction of one layer in plain operations, which every tool and device understands."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _tracing
from ._cells import Cell, wide_dtype
from ._rows import Rows
from ._scan import scan


def run_direction(
    cell: Cell,
    input: Tensor,
    weights: Sequence[Tensor | None],
    state: Sequence[Tensor],
    reverse: bool,
    *,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    mask: Tensor | None = None,
) -> list[Tensor]:
    """Returns the output and then the final state. Like the kernels, it sums in float32 or wider.

    Args:
        input: [steps, batch, features]. The results have its dtype.
        weights: `weight_ih`, `weight_hh`, `bias_ih`, `bias_hh` and, if there is one, `weight_hr`.
        state: each part is [batch, size].
        lengths: [batch].
        resets: bool [steps, batch].
        mask: [batch, size]; it multiplies the h that the recurrent weights read.
    """
    dtype, wide, device = input.dtype, wide_dtype(input.dtype), input.device.type
    weight_ih, weight_hh, bias_ih, bias_hh, *weight_hr = (
        None if weight is None else weight.to(wide) for weight in weights
    )
    assert weight_ih is not None and weight_hh is not None
    real = cuts = None
    if lengths is not None:
        real = (torch.arange(input.shape[0], device=input.device)[:, None] < lengths)[..., None]
        input = input.masked_fill(~real, 0)
    if resets is not None:
        cuts = resets[..., None] if real is None else resets[..., None] & real
        if reverse:  # Going backward, the state is dropped after the step that has the reset.
            cuts = torch.cat([cuts, cuts.new_zeros(1, cuts.shape[1], 1)])[1:]

    is_autocast = _tracing.autocast_dtype(input) is not None
    with torch.autocast(device, enabled=False) if is_autocast else nullcontext():
        sequences = _present(
            projected=F.linear(input.to(wide), weight_ih, bias_ih), real=real, cut=cuts
        )
        constants = _present(
            weight_hh=weight_hh.t(),
            bias_hh=bias_hh,
            weight_hr=weight_hr[0].t() if weight_hr and weight_hr[0] is not None else None,
            mask=mask,
            zero=None if cuts is None else weight_hh.new_zeros(1),
        )
        groups = (
            [part.to(wide) for part in state],
            [each.flip(0) if reverse else each for each in sequences.values()],
            list(constants.values()),
        )
        if _tracing.is_onnx():  # Otherwise the exporter would work out a backward pass too.
            groups = tuple([tensor.detach() for tensor in group] for group in groups)  # type: ignore[assignment]
        *final, output = scan(partial(_step, cell, [*sequences, *constants]), *groups)
    output = output.flip(0) if reverse else output
    output = output if real is None else output.masked_fill(~real, 0)
    return [result.to(dtype) for result in (output, *final)]


def _present(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _step(cell: Cell, names: list[str], *values: Any) -> list[Any]:
    """`values` are the state's parts, and then one for each name."""
    state = list(values[: len(cell.states)])
    given = dict(zip(names, values[len(cell.states) :], strict=True))
    if "cut" in given:  # A product with zero would let NaN through.
        state = [given["zero"].where(given["cut"], part) for part in state]
    recurrent = (state[0] * given["mask"] if "mask" in given else state[0]) @ given["weight_hh"]
    if "bias_hh" in given:
        recurrent = recurrent + given["bias_hh"]
    new = list(cell.advance(given["projected"], recurrent, state))
    if "weight_hr" in given:
        new[0] = new[0] @ given["weight_hr"]
    if "real" in given:
        new = [part.where(given["real"], old) for part, old in zip(new, state, strict=True)]
    return new


def run_rows(
    cell: Cell,
    input: Tensor,
    weights: Sequence[Tensor | None],
    state: Sequence[Tensor],
    reverse: bool,
    rows: Rows,
    mask: Tensor | None,
) -> list[Tensor]:
    """Like `run_direction`, for rows in either of the kernels' layouts."""
    run = partial(run_direction, lengths=rows.lengths, mask=mask)
    if rows.starts is None or rows.lengths is None:
        return run(cell, input, weights, state, reverse)
    tokens = input.shape[0]
    steps = torch.arange(rows.longest, device=input.device)[:, None]
    places = (rows.starts + steps).where(steps < rows.lengths, tokens)  # Padding has a spare place.
    output, *final = run(cell, F.pad(input[:, 0], (0, 0, 0, 1))[places], weights, state, reverse)
    joined = output.new_zeros(tokens + 1, output.shape[2]).index_put((places,), output)
    return [joined[:tokens, None], *final]
