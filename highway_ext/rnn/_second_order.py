"""The derivative of the kernels' backward pass, by doing both passes again in plain operations."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._invocation import Incoming, Invocation
from ._steps import run_in_steps

Placed = dict[int, Tensor]  # the tensors of a list that may hold None, by their places


def gradients_in_plain_operations(call: Invocation, incoming: Incoming) -> list[Tensor]:
    """Returns what the kernels' backward pass does."""
    found = _backward(call, incoming, _placed(call.sources()), _placed(incoming.grads()))
    return [found[place] for place, is_wanted in enumerate(incoming.wanted) if is_wanted]


def differentiate_gradients(
    call: Invocation, incoming: Incoming, grads: Sequence[Tensor | None]
) -> tuple[list[Any], list[Any]]:
    """Takes the gradients of a backward pass's results to those of its sources and its grads."""
    wanted = [place for place, is_wanted in enumerate(incoming.wanted) if is_wanted]
    outgoing = {wanted[index]: grad for index, grad in _placed(grads).items()}
    sources, given = _placed(call.sources()), _placed(incoming.grads())

    def backward(sources: Placed, given: Placed) -> Placed:
        found = _backward(call, incoming, sources, given)
        return {place: found[place] for place in outgoing}

    of_sources: Placed = {}
    of_given: Placed = {}
    if given and outgoing:
        cotangents = {place: grad.to(sources[place].dtype) for place, grad in outgoing.items()}
        with torch.autocast(call.input.device.type, enabled=False):
            of_sources, of_given = torch.func.vjp(backward, sources, given)[1](cotangents)
    return _listed(of_sources, len(incoming.wanted)), _listed(of_given, len(incoming.grads()))


def _backward(call: Invocation, incoming: Incoming, sources: Placed, given: Placed) -> Placed:
    if incoming.changed:
        raise RuntimeError(
            f"HighwayLSTM: {incoming.changed} was changed in place after the forward pass, "
            "but a second derivative needs it as it was"
        )

    def forward(sources: Placed) -> Placed:
        results = run_in_steps(call.with_sources(_listed(sources, len(incoming.wanted))))
        return {place: results[place] for place in given}

    return torch.func.vjp(forward, sources)[1](given)[0]


def _placed(tensors: Sequence[Tensor | None]) -> Placed:
    return {place: tensor for place, tensor in enumerate(tensors) if tensor is not None}


def _listed(tensors: Placed, count: int) -> list[Tensor | None]:
    return [tensors.get(place) for place in range(count)]
