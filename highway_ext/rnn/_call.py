"""One call of HighwayLSTM, LSTM or GRU: checks it, makes it time-major, and picks its engine."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.arguments import Checks
from .._core.loader import BUILT, require_support
from .._core.operators import untraced
from . import _arguments, _choice, _tracing
from ._network import Network, Parts, run_in_steps, run_on_kernels, run_on_torch
from ._operators import prepare_lengths
from ._packing import packing_of
from ._rows import Rows
from ._segments import Segments, plan_segments
from ._tracing import autocast_dtype


def run(network: Network, input: Any, hx: Any, lengths: Any, resets: Any) -> tuple[Any, Parts]:
    """Takes the arguments of a module's `forward`. Returns the output and the state's parts."""
    check = network.check
    _arguments.input(input, lengths, check)
    if isinstance(input, PackedSequence):
        return _run_packed(network, input, hx, resets)
    if network.uses_kernels:
        require_support(f"{check.caller}: input", input)
    if lengths is not None:
        lengths = _arguments.lengths(lengths, check=check)
    if resets is not None:
        resets = _arguments.resets(resets, input, check)

    if input.dim() == 2:
        state = _checked_state(network, hx)
        output, state = _run_padded(
            network,
            input.unsqueeze(1),
            None if state is None else tuple([part.unsqueeze(1) for part in state]),
            None if lengths is None else lengths.flatten(),
            None if resets is None else resets.unsqueeze(1),
        )
        return output.squeeze(1), tuple([part.squeeze(1) for part in state])
    if network.batch_first:
        input, resets = input.transpose(0, 1), None if resets is None else resets.t()
    state = _checked_state(network, hx, input.shape[1])
    output, state = _run_padded(network, input, state, lengths, resets)
    return output.transpose(0, 1) if network.batch_first else output, state


def _checked_state(network: Network, hx: Any, *batch: int) -> Parts | None:
    if hx is None:
        return None
    check, names = network.check, network.cell.states
    parts = _arguments.pair("hx", hx, check) if len(names) == 2 else (check.tensor("hx", hx),)
    for name, part, shape in zip(names, parts, network.state_shapes(*batch), strict=True):
        _arguments.has_shape(name, part, shape, check)
    return parts


def _run_packed(
    network: Network, input: PackedSequence, hx: Any, resets: Any
) -> tuple[PackedSequence, Parts]:
    packing = packing_of(network.check, input, on_kernels=network.uses_kernels)
    state = _checked_state(network, hx, packing.batch)
    if resets is not None:
        resets = untraced(_packed_resets)(network.check, resets, input)
    lay_out = packing.join if network.uses_kernels else packing.pad
    tokens, resets = (
        lay_out(input.data.contiguous()),
        None if resets is None else lay_out(resets)[..., 0],
    )
    if network.uses_kernels:
        output, state = run_on_kernels(network, tokens, state, packing.rows, resets)
        return packing.sequence(packing.tokens(output)), state
    output, state = _run_padded(network, tokens, state, packing.rows.lengths, resets)
    return packing.sequence(packing.unpad(output)), state


def _packed_resets(check: Checks, resets: Any, input: PackedSequence) -> Tensor:
    """Takes a PackedSequence, or just its data, to [tokens, 1]."""
    if isinstance(resets, PackedSequence):
        _arguments.same_packing(resets, input, check)
        resets = resets.data
    return _arguments.resets(resets, input.data, check).to(input.data.device)[:, None].contiguous()


def _run_padded(
    network: Network,
    input: Tensor,
    state: Parts | None,
    lengths: Tensor | None,
    resets: Tensor | None,
) -> tuple[Tensor, Parts]:
    """The state has the right shape, and so has `resets`. The rest is still to be checked."""
    check, is_plain = network.check, _tracing.needs_plain_operations()
    if network.uses_kernels and not is_plain:
        rows = Rows(_checked_lengths(check, lengths, input))
        return run_on_kernels(network, input, state, rows, _beside(input, resets))

    named = {} if state is None else dict(zip(network.cell.states, state, strict=True))
    is_cast = autocast_dtype(input) is not None
    _arguments.like_weight(input, named, network.layers[0][0].weight_ih, is_cast, check)
    if state is None:
        state = network.zero_state(input, input.shape[1])
    if not (network.recurrent_dropout or is_plain or _tracing.is_recorded()):
        if lengths is None and resets is not None and input.shape[0] == 1:
            return _run_padded(network, input, _without_hx(network, state, resets[0]), None, None)
        if lengths is None and resets is None and input.shape[0] > 0:
            return run_on_torch(network, input, state)
        if _choice.is_packing_faster(input):
            backward = [direction.reverse for direction in network.directions()]
            plan = untraced(_plan)(check, input, lengths, resets, backward)
            if plan is not None:
                return _run_segments(network, input, state, plan)
    lengths = _checked_lengths(check, lengths, input)
    return run_in_steps(network, input, state, lengths, _beside(input, resets))


def _beside(input: Tensor, resets: Tensor | None) -> Tensor | None:
    return None if resets is None else resets.to(input.device)


def _without_hx(network: Network, state: Parts, resets: Tensor) -> Parts:
    """Applies the resets of step 0, which concern only the forward directions."""
    dropped = resets.to(state[0].device)[:, None]
    backward = [direction.reverse for direction in network.directions()]
    if any(backward):
        kept = torch.zeros_like(dropped)
        dropped = torch.stack([kept if reverse else dropped for reverse in backward])
    return tuple([part.masked_fill(dropped, 0) for part in state])


def _plan(
    check: Checks,
    input: Tensor,
    lengths: Tensor | None,
    resets: Tensor | None,
    backward: list[bool],
) -> Segments | None:
    """Returns None if the host cannot know where the cuts are, or if there is no token."""
    given = [tensor for tensor in (lengths, resets) if tensor is not None]
    if not all(map(_tracing.is_readable, given)) or _tracing.is_captured(input):
        return None
    if lengths is not None:
        lengths = _checked_lengths(check, lengths.cpu(), _on_host_like(input))
    return plan_segments(input, lengths, None if resets is None else resets.cpu(), backward)


def _run_segments(
    network: Network, input: Tensor, state: Parts, segments: Segments
) -> tuple[Tensor, Parts]:
    steps, batch = input.shape[:2]
    tokens, initial = segments.gather(input), tuple([segments.initial(part) for part in state])
    output, reached = run_on_torch(network, tokens, initial, segments.batch_sizes)
    final = [segments.final(*parts) for parts in zip(reached, state, strict=True)]
    return segments.scatter(output, steps, batch), tuple(final)


def _checked_lengths(check: Checks, lengths: Tensor | None, input: Tensor) -> Tensor | None:
    """Returns them as int32 on the input's device."""
    if lengths is None:
        return None
    if _tracing.is_onnx():  # ONNX has no assertion.
        _arguments.has_shape("lengths", lengths, input.shape[1:2], check)
        return lengths.to(input.device, torch.int32)
    if input.is_cpu or input.is_meta or (input.is_cuda and not BUILT["why_cpu_only"]):
        return prepare_lengths(lengths, input.detach())
    return prepare_lengths(lengths.cpu(), _on_host_like(input)).to(input.device)


def _on_host_like(input: Tensor) -> Tensor:
    """All that the check of lengths reads of the input."""
    return torch.empty(*input.shape[:2], 0, device="cpu")
