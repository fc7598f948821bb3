"""A whole stack as plain data, and the three engines that can run it.

Each engine takes time-major tokens and the state's parts, each [layers * directions, batch, size],
and returns the output and the final state. `_call.py` picks one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import Checks
from . import _cells, _steps
from ._rows import Rows
from ._stack import Direction, Stack, cast, masks_for, variational_dropout
from ._tracing import autocast_dtype

Parts = tuple[Tensor, ...]


class Network(NamedTuple):
    """What a module holds, for one call. Outside training, both probabilities are zero."""

    check: Checks
    cell: _cells.Cell
    layers: list[list[Direction]]
    sizes: tuple[int, ...]  # of each part of the state
    batch_first: bool
    dropout: float
    recurrent_dropout: float
    uses_kernels: bool  # If not, it must be a stack that nn.LSTM or nn.GRU could hold.
    projections: Sequence[Tensor] = ()  # each direction's weight_hr, if there is a proj_size
    variational_dropout: bool = False
    mask_output: bool = False

    def directions(self) -> list[Direction]:
        return [direction for layer in self.layers for direction in layer]

    def state_shapes(self, *batch: int) -> list[tuple[int, ...]]:
        return [(len(self.layers) * len(self.layers[0]), *batch, size) for size in self.sizes]

    def zero_state(self, like: Tensor, batch: int) -> Parts:
        return tuple([like.new_zeros(shape) for shape in self.state_shapes(batch)])

    def draw_masks(self, input: Tensor, rows: Rows) -> Tensor | None:
        if not self.recurrent_dropout:
            return None
        dropouts = [self.recurrent_dropout] * len(self.directions())
        return masks_for(rows, input, self.sizes[0], dropouts)

    def between_layers(self, sequence: Tensor, rows: Rows) -> Tensor:
        if not self.dropout:
            return sequence
        if self.variational_dropout:
            return variational_dropout(sequence, rows, self.dropout)
        return F.dropout(sequence, self.dropout)


def run_on_kernels(network: Network, input: Tensor, state: Any, rows: Rows) -> tuple[Tensor, Parts]:
    """The one way from the three modules to our kernels. A state of None is zeros."""
    highway, masks = network.cell.name == "highway", network.draw_masks(input, rows)
    stack = Stack(rows, state, masks, highway=highway, mask_output=network.mask_output)
    for index, directions in enumerate(network.layers):
        input = stack.run_layer(network.between_layers(input, rows) if index else input, directions)
    return input, stack.final_state()


def run_on_torch(
    network: Network, input: Tensor, state: Parts, batch_sizes: Tensor | None = None
) -> tuple[Tensor, Parts]:
    """Calls the operator behind `nn.LSTM` or `nn.GRU`. With `batch_sizes`, the input is packed."""
    weights = [
        weight
        for index, direction in enumerate(network.directions())
        for weight in (*direction[:4], *network.projections[index : index + 1])
        if weight is not None
    ]
    first = network.layers[0]
    trains = network.dropout > 0 or torch.is_grad_enabled()  # cuDNN saves nothing otherwise.
    options = first[0].bias_ih is not None, len(network.layers), network.dropout, trains
    operator: Any = torch.gru if network.cell.name == "gru" else torch.lstm
    parts = [part.contiguous() for part in state]  # cuDNN takes no others.
    hx = parts[0] if network.cell.name == "gru" else parts
    if batch_sizes is None:
        output, *final = operator(input, hx, weights, *options, len(first) == 2, False)
    else:
        output, *final = operator(input, batch_sizes, hx, weights, *options, len(first) == 2)
    return output, tuple(final)


def run_in_steps(
    network: Network, input: Tensor, state: Parts, lengths: Tensor | None, resets: Tensor | None
) -> tuple[Tensor, Parts]:
    """Runs padded input in plain operations. It can do anything, and is the slowest."""
    rows, masks = Rows(lengths), network.draw_masks(input, Rows())
    dtype = autocast_dtype(input)
    input = input if dtype is None else cast(input, dtype)
    finals: list[list[Tensor]] = []
    for layer, directions in enumerate(network.layers):
        input, outputs = network.between_layers(input, rows) if layer else input, []
        for index, direction in enumerate(directions, len(finals)):
            mask = None if masks is None else masks[index]
            output, *final = _steps.run_direction(
                network.cell,
                input,
                [*direction[:4], *network.projections[index : index + 1]],
                [part[index] for part in state],
                direction.reverse,
                lengths=lengths,
                resets=resets,
                mask=mask,
            )
            outputs.append(rows.masked(output, mask) if network.mask_output else output)
            finals.append(final)
        input = torch.cat(outputs, dim=2)
    return input, tuple([torch.stack(parts) for parts in zip(*finals, strict=True)])
