"""The derivative of the kernels' backward pass, by doing both passes again in plain operations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.models import version_of
from . import _cells, _steps
from ._rows import Rows

HELD = "bias_ih", "bias_hh", "h_0", "c_0"
INCOMING = "grad_output", "grad_h_n", "grad_c_n"
_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
_SOURCES = "input", *_WEIGHTS, "h_0", "c_0"  # in the order of the backward pass's results


class Held(NamedTuple):
    """The arguments that only a second derivative reads, named by `HELD`.

    Saving them as autograd does would forbid changing a state in place before any backward pass.
    """

    tensors: tuple[Tensor | None, ...]
    versions: list[int]

    @staticmethod
    def of(*tensors: Tensor | None) -> "Held":
        return Held(tensors, [version_of(t) for t in tensors])

    def arguments(self) -> list[Any]:
        """The tensors, and then the names of any that have been changed in place since."""
        versions = zip(HELD, self.versions, Held.of(*self.tensors).versions, strict=True)
        changed = " and ".join(name for name, then, now in versions if then != now)
        return [*([None] * len(HELD) if changed else self.tensors), changed]


def differentiate_gradients(
    values: dict[str, Any], grads: Sequence[Tensor | None]
) -> dict[str, Tensor]:
    """Given the gradients of a backward pass's results, returns those of its arguments by name.

    `values` has the arguments of both passes by name, and `changed` from `Held.arguments`.
    """
    if values["changed"]:
        raise RuntimeError(
            f"HighwayLSTM: {values['changed']} was changed in place after the forward pass, "
            "but a second derivative needs it as it was"
        )
    cell = _cells.HIGHWAY if values["highway"] else _cells.LSTM
    rows = Rows(values["lengths"], values["starts"], values["longest"])
    sources, incoming = _present(values, _SOURCES), _present(values, INCOMING)
    outgoing = _present(dict(zip(_SOURCES, grads, strict=True)), tuple(sources))
    if not (incoming and outgoing):
        return {}

    def forward(sources: dict[str, Tensor]) -> dict[str, Tensor]:
        input, hidden = sources["input"], sources["weight_hh"].shape[1]
        zeros = input.new_zeros(rows.count(input), hidden)
        weights = [sources.get(name) for name in _WEIGHTS]
        state = [sources.get(name, zeros) for name in cell.states]
        results = _steps.run_rows(
            cell, input, weights, state, values["reverse"], rows, values["mask"]
        )
        return _present(dict(zip(INCOMING, results, strict=True)), tuple(incoming))

    def backward(sources: dict[str, Tensor], incoming: dict[str, Tensor]) -> dict[str, Tensor]:
        (gradients,) = torch.func.vjp(forward, sources)[1](incoming)
        return _present(gradients, tuple(outgoing))

    with torch.autocast(values["input"].device.type, enabled=False):
        of_sources, of_incoming = torch.func.vjp(backward, sources, incoming)[1](outgoing)
    return of_sources | of_incoming


def _present(values: dict[str, Any], names: tuple[str, ...]) -> dict[str, Tensor]:
    return {name: values[name] for name in names if values[name] is not None}
