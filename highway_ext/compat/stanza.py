"""Stanza's `HighwayLSTM`, with its arguments, parameters and results, on the fused kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.arguments import Checks
from .._core.models import refreshed
from .._core.stored import Versioned, stored_as
from ..rnn import _arguments, _cells, _weights
from ..rnn._packing import Packing, packing_for, packing_of
from ..rnn._parts import (
    apply_cell,
    has_hooks,
    joined_states,
    masks_at,
    must_be_called,
    run_steps,
    states_at,
)
from ..rnn._stack import Direction, State, draw_masks, run_stack

__all__ = ["HighwayLSTM"]

_check = Checks("HighwayLSTM")


@stored_as("StanzaParameters")
class _Parameters(Versioned, nn.Module):
    """Those of an `nn.LSTM` or an `nn.LSTMCell`: one set for each suffix."""

    def __init__(self, features: int, hidden: int, bias: bool, suffixes: list[str]) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.suffixes = features, hidden, suffixes
        shapes = [(4 * hidden, features), (4 * hidden, hidden)]
        for suffix in suffixes:
            _weights.register_direction(self, suffix, shapes, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def directions(self) -> list[Direction]:
        ways = enumerate(self.suffixes)
        return [_weights.named_direction(self, suffix, way == 1) for way, suffix in ways]

    def forward(self, input: Any, hx: Any = None) -> Any:
        """As an `nn.LSTM` on a PackedSequence, and as an `nn.LSTMCell` on one step's tokens."""
        directions = self.directions()
        if isinstance(input, PackedSequence):
            packing = packing_of(_check, input)
            output, state = _run_layer(directions, packing, input.data, hx, None, as_cells=False)
            return packing.sequence(output), state
        weight_ih, weight_hh, bias_ih, bias_hh, *_ = directions[0]
        h, c = hx
        return apply_cell(F.linear(input, weight_ih, bias_ih), F.linear(h, weight_hh, bias_hh), c)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


@stored_as("StanzaCells")
class _Cells(Versioned, nn.Module):
    """What Stanza has in place of an `nn.LSTM` when there is recurrent dropout."""

    def __init__(self, cells: list[_Parameters], dropout: float) -> None:
        super().__init__()
        self.rec_drop, self.cells = nn.Dropout(dropout), nn.ModuleList(cells)

    def forward(
        self, input: PackedSequence, hx: State | None = None
    ) -> tuple[PackedSequence, State]:
        outputs, finals = [], []
        cell: Any
        for way, cell in enumerate(self.cells):
            mask = self.rec_drop(input.data.new_ones(int(input.batch_sizes[0]), cell.hidden_size))
            output, final = run_steps(
                cell, input, states_at(hx, way, 1), cell.hidden_size, mask, way == 1
            )
            outputs.append(output.data)
            finals.append(final)
        return input._replace(data=torch.cat(outputs, dim=1)), joined_states(finals)


@stored_as("StanzaLayer")
class _Layer(Versioned, nn.Module):
    """Holds a layer's recurrent parameters. Stanza names them one way with dropout, one without."""

    def __init__(self, features: int, hidden: int, bias: bool, ways: int, dropout: float) -> None:
        super().__init__()
        self.lstm: Any
        if dropout:
            self.lstm = _Cells(
                [_Parameters(features, hidden, bias, [""]) for _ in range(ways)], dropout
            )
        else:
            self.lstm = _Parameters(features, hidden, bias, ["_l0", "_l0_reverse"][:ways])

    def forward(self, input: PackedSequence, lengths: object, hx: State | None = None) -> Any:
        return self.lstm(input, hx)

    def recurrent_dropout(self) -> float:
        lstm = self.lstm
        return lstm.rec_drop.p if isinstance(lstm, _Cells) and lstm.rec_drop.training else 0

    def directions(self) -> list[Direction]:
        holders = self.lstm.cells if isinstance(self.lstm, _Cells) else [self.lstm]
        sets = [one for holder in holders for one in refreshed(holder).directions()]
        return [one._replace(reverse=way == 1) for way, one in enumerate(sets)]


def _must_call(layer: Any) -> bool:
    """Whether the layer, or a part of it, does something that the kernels would leave out."""
    if must_be_called(layer, _Layer):
        return True
    lstm = layer.lstm
    if not isinstance(lstm, _Cells):
        return must_be_called(lstm, _Parameters)
    return (
        has_hooks(lstm)
        or must_be_called(lstm.rec_drop, nn.Dropout)
        or any(must_be_called(cell, _Parameters) for cell in lstm.cells)
    )


class HighwayLSTM(Versioned, nn.Module):
    """A stack whose layers each give `LSTM(x) + sigmoid(gate(x)) * highway_func(highway(x))`.

    Call it as `output, (h_n, c_n) = lstm(input, seqlens, hx=None)`:
        input: a `PackedSequence`, or a padded batch.
        seqlens: the lengths of a padded batch's rows, on the host, in any order.
        hx: `(h_0, c_0)`, each [num_layers * directions, batch, hidden_size]; zeros by default.
        output: a `PackedSequence`, or with `pad=True` a batch padded to its longest row.
        h_n, c_n: the plain LSTMs' final states, before the highway.

    Args:
        input_size: features of each token.
        hidden_size: features of each direction's state and output.
        num_layers: layers in the stack.
        bias: whether the LSTMs have biases.
        batch_first: whether padded input and output are [batch, steps, ...].
        dropout: probability of dropping each input of each layer but the first.
        bidirectional: whether each layer also has a backward LSTM.
        rec_dropout: probability of dropping a unit of the state that is fed back.
        highway_func: applied to the highway's projection. None leaves that as it is.
        pad: whether the output is a padded batch.

    Example:
        >>> lstm = HighwayLSTM(8, 16, 2, batch_first=True, bidirectional=True, pad=True)
        >>> output, (h_n, c_n) = lstm(torch.randn(3, 5, 8), [4, 2, 1])
        >>> output.shape, h_n.shape
        (torch.Size([3, 4, 32]), torch.Size([4, 3, 16]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0,
        bidirectional: bool = False,
        rec_dropout: float = 0,
        highway_func: Callable[[Tensor], Tensor] | None = None,
        pad: bool = False,
    ) -> None:
        super().__init__()
        self.input_size = _arguments.size("input_size", input_size)
        self.hidden_size = _arguments.size("hidden_size", hidden_size)
        self.num_layers = _arguments.size("num_layers", num_layers)
        self.bias = _check.flag("bias", bias)
        self.batch_first = _check.flag("batch_first", batch_first)
        self.dropout = _arguments.probability("dropout", dropout)
        self.bidirectional = _check.flag("bidirectional", bidirectional)
        self.num_directions = 2 if bidirectional else 1
        rec_dropout = _arguments.probability("rec_dropout", rec_dropout)
        if highway_func is not None and not callable(highway_func):
            raise TypeError(_check.complaint("highway_func", highway_func, "a function or None"))
        self.highway_func = highway_func
        self.pad = _check.flag("pad", pad)

        self.lstm: Any = nn.ModuleList()
        self.highway, self.gate = nn.ModuleList(), nn.ModuleList()
        self.drop = nn.Dropout(self.dropout)
        hidden, ways = self.hidden_size, self.num_directions
        for features in [self.input_size] + [ways * hidden] * (self.num_layers - 1):
            self.lstm.append(_Layer(features, hidden, self.bias, ways, rec_dropout))
            for linears in self.highway, self.gate:
                linear = nn.Linear(features, ways * hidden)
                nn.init.zeros_(linear.bias)
                linears.append(linear)

    def forward(
        self,
        input: Tensor | PackedSequence,
        seqlens: Tensor | Sequence[int] | None = None,
        hx: State | None = None,
    ) -> tuple[Tensor | PackedSequence, State]:
        packing, tokens = self._pack(input, seqlens)
        ways, hidden = self.num_directions, self.hidden_size
        _arguments.state(hx, (self.num_layers * ways, packing.batch, hidden))
        masks, finals, calls_parts = None, [], any(_must_call(layer) for layer in self.lstm)
        if not calls_parts:
            dropouts = [p for layer in self.lstm for p in [layer.recurrent_dropout()] * ways]
            masks = draw_masks(tokens, packing.batch, hidden, dropouts)
        layers = zip(self.lstm, self.gate, self.highway, strict=True)
        for index, (layer, gate, highway) in enumerate(layers):
            if index:
                tokens = self.drop(tokens)
            initial = states_at(hx, index * ways, ways)
            if calls_parts:
                output, final = layer(packing.sequence(tokens), seqlens, initial)
                recurrent = output.data
            else:
                own = masks_at(masks, index * ways, ways)
                as_cells = isinstance(layer.lstm, _Cells)
                recurrent, final = _run_layer(
                    layer.directions(), packing, tokens, initial, own, as_cells
                )
            finals.append(final)
            carried = highway(tokens)
            if self.highway_func is not None:
                carried = self.highway_func(carried)
            tokens = torch.addcmul(recurrent, gate(tokens).sigmoid(), carried)
        state = joined_states(finals)
        if not self.pad:
            return packing.sequence(tokens), state
        padded = packing.pad(tokens)
        return padded.transpose(0, 1) if self.batch_first else padded, state

    def _pack(self, input: Tensor | PackedSequence, seqlens: object) -> tuple[Packing, Tensor]:
        if isinstance(input, PackedSequence):
            return packing_of(_check, input), input.data
        input = _check.tensor("input", input, "a Tensor or a PackedSequence")
        if input.dim() != 3:
            raise ValueError(_check.complaint("input's shape", list(input.shape), "a 3-D tensor"))
        input = input.transpose(0, 1) if self.batch_first else input
        packing = packing_for(_check, input, "seqlens", seqlens)
        return packing, packing.unpad(input)


def _run_layer(
    directions: list[Direction],
    packing: Packing,
    tokens: Tensor,
    state: State | None,
    masks: Tensor | None,
    as_cells: bool,
) -> tuple[Tensor, State]:
    """`as_cells` is whether Stanza has `nn.LSTMCell`s here, whose precision is `nn.Linear`'s."""
    joined = packing.join(tokens)
    output, final = run_stack(
        _cells.LSTM, [directions], joined, state, packing.rows, masks, follows_matmul=as_cells
    )
    return packing.tokens(output), final
