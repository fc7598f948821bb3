"""A module's stack as plain data, and the three engines that can run it.

Each engine takes time-major tokens and the state's parts, each [layers * directions, batch, size],
and returns the output and the final state. `_call.py` picks one.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.arguments import Checks
from . import _cells, _steps
from ._rows import Rows
from ._stack import Direction, Dropout, draw_masks, dropout_by, invocation, run_stack, scale_for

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
        return draw_masks(input, rows.count(input), self.sizes[0], dropouts)

    def draw(self, input: Tensor, rows: Rows) -> tuple[Tensor | None, Dropout | None]:
        """Draws the recurrent masks, and the dropout of the layers' outputs."""
        masks = self.draw_masks(input, rows)
        between = self._draw_between_layers(input, rows)
        if masks is None or not self.mask_output:
            return masks, between
        side_by_side = masks.unflatten(0, (len(self.layers), -1)).transpose(1, 2).flatten(2)
        own = dropout_by(side_by_side, self.recurrent_dropout, input, rows)
        if own is None or between is None:
            return masks, own
        scales = [scale * own.scales[0] for scale in between.scales] + own.scales[-1:]
        return masks, Dropout(torch.cat([own.keep[:-1] & between.keep, own.keep[-1:]]), scales)

    def _draw_between_layers(self, input: Tensor, rows: Rows) -> Dropout | None:
        count, size = len(self.layers) - 1, len(self.layers[0]) * self.sizes[0]
        if not (self.dropout and count):
            return None
        if self.variational_dropout:
            masks = draw_masks(input, rows.count(input), size, [self.dropout] * count)
            return dropout_by(masks, self.dropout, input, rows)
        keep = input.new_empty((count, *input.shape[:2], size), dtype=torch.bool)
        return Dropout(keep.bernoulli_(1 - self.dropout), [scale_for(self.dropout)] * count)


def run_on_kernels(
    network: Network, input: Tensor, state: Parts | None, rows: Rows, resets: Tensor | None
) -> tuple[Tensor, Parts]:
    """A state of None is zeros."""
    drawn = network.draw(input, rows)
    return run_stack(network.cell, network.layers, input, state, rows, *drawn, resets)


def run_on_torch(
    network: Network, input: Tensor, state: Parts, batch_sizes: Tensor | None = None
) -> tuple[Tensor, Parts]:
    """Calls the operator behind `nn.LSTM` or `nn.GRU`. With `batch_sizes`, the input is packed."""
    weights = [
        weight
        for direction in network.directions()
        for weight in (*direction[:4], direction.weight_hr)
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
    """Runs padded input in plain operations."""
    rows = Rows(lengths)
    drawn = network.draw(input, rows)
    call = invocation(network.cell, network.layers, input, state, rows, *drawn, resets)
    output, *final = _steps.run_in_steps(call)
    return output, tuple(final)
