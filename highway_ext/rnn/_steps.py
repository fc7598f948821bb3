"""Runs a stack in plain operations, which every tool and device understands."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _tracing
from ._cells import CELLS, Cell, wide_dtype
from ._invocation import Invocation
from ._scan import scan


def run_in_steps(call: Invocation) -> list[Tensor]:
    """Returns the output and the final state's parts. It can do anything, and is the slowest."""
    if call.starts is not None:
        return _run_joined(call)
    cell, input, weights = CELLS[call.cell], call.input.to(call.result_dtype()), iter(call.weights)
    present = True, True, call.has_bias_ih, call.has_bias_hh, call.has_weight_hr
    given = [call.h_0, call.c_0][: len(cell.states)]
    shapes = call.state_shapes()
    initial = [input.new_zeros(shapes[i]) if part is None else part for i, part in enumerate(given)]
    finals: list[list[Tensor]] = []
    for layer in range(len(call.reverse) // call.ways):
        outputs = []
        for index in range(len(finals), len(finals) + call.ways):
            own = [next(weights) if exists else None for exists in present]
            output, *final = _run_direction(
                cell,
                input,
                own,
                [part[index] for part in initial],
                bool(call.reverse[index]),
                lengths=call.lengths,
                resets=call.resets,
                mask=None if call.masks is None else call.masks[index],
            )
            outputs.append(output)
            finals.append(final)
        input = torch.cat(outputs, dim=2)
        if call.keep is not None and layer < len(call.scales):
            input = input * call.keep[layer] * call.scales[layer]
    return [input, *(torch.stack(parts) for parts in zip(*finals, strict=True))]


def _run_joined(call: Invocation) -> list[Tensor]:
    assert call.starts is not None and call.lengths is not None
    tokens = call.input.shape[0]
    steps = torch.arange(call.longest, device=call.input.device)[:, None]
    is_real = steps < call.lengths
    places = (call.starts + steps).where(is_real, 0)
    padded = call._replace(
        input=call.input[places, 0],
        starts=None,
        resets=None if call.resets is None else call.resets[places, 0],
        keep=None if call.keep is None else call.keep[:, :, 0][:, places],
    )
    output, *final = run_in_steps(padded)
    joined = output.new_zeros(tokens + 1, output.shape[2])  # Padding goes to a spare place.
    return [joined.index_put((places.where(is_real, tokens),), output)[:tokens, None], *final]


def _run_direction(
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
        weights: `weight_ih`, `weight_hh`, `bias_ih`, `bias_hh` and `weight_hr`.
        state: each part is [batch, size].
        lengths: [batch].
        resets: bool [steps, batch].
        mask: [batch, size]; it multiplies the h that the recurrent weights read.
    """
    dtype, wide, device = input.dtype, wide_dtype(input.dtype), input.device.type
    weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = (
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
            weight_hr=None if weight_hr is None else weight_hr.t(),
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
