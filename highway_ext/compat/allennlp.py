"""AllenNLP's highway LSTMs, with their arguments, parameters and results, on the fused kernels.

Each takes a `PackedSequence`, sorted or not, and returns one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.arguments import Checks
from .._core.stored import Versioned, stored_as
from ..rnn import _arguments, _cells, _weights
from ..rnn._packing import Packing, packing_of
from ..rnn._parts import apply_cell, joined_states, masks_at, must_be_called, run_steps, states_at
from ..rnn._rows import Rows
from ..rnn._stack import State, draw_masks, dropout_by, run_stack, variational_dropout

__all__ = [
    "AlternatingHighwayLSTM",
    "AugmentedLstm",
    "StackedAlternatingLstm",
    "StackedBidirectionalLstm",
]


class _Encoder(Versioned, nn.Module):
    """What AllenNLP's encoder wrappers read from a module, and the checks of a call."""

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_size = _arguments.size("input_size", input_size, self._check)
        self.hidden_size = _arguments.size("hidden_size", hidden_size, self._check)

    @property
    def _check(self) -> Checks:
        return Checks(type(self).__name__)

    def _probability(self, value: float, name: str = "recurrent_dropout_probability") -> float:
        return _arguments.probability(name, value, self._check)

    def _packing(self, inputs: PackedSequence) -> Packing:
        check = self._check
        if not isinstance(inputs, PackedSequence):
            raise TypeError(check.complaint("inputs' type", type(inputs), "a PackedSequence"))
        return packing_of(check, inputs)

    def _run(
        self,
        inputs: PackedSequence,
        state: State | None,
        layers: Sequence[Sequence["AugmentedLstm"]],
        between: Callable[[Tensor, Rows], Tensor] | None = None,
    ) -> tuple[PackedSequence, State]:
        """Runs layers of one or two directions, which share the layer's initial state."""
        packing = self._packing(inputs)
        batch, hidden = packing.batch, self.hidden_size
        spare = None
        if isinstance(state, (tuple, list)) and not state:
            state = None
        if state is not None:
            h_0, c_0 = _arguments.pair("initial_state", state, self._check)
            count = max(h_0.shape[1], batch) if h_0.dim() == 3 else batch
            _arguments.state((h_0, c_0), (len(layers), count, hidden), self._check)
            if len(layers[0]) == 2:
                h_0, c_0 = (torch.stack([part, part], dim=1).flatten(0, 1) for part in (h_0, c_0))
            if count > batch:  # AllenNLP returns the state's further rows as they came.
                spare = h_0[:, batch:], c_0[:, batch:]
                h_0, c_0 = h_0[:, :batch], c_0[:, :batch]
            state = h_0, c_0

        if any(self._must_call(one) for layer in layers for one in layer):
            output, (h_n, c_n) = self._call_parts(inputs, packing, state, layers, between)
        else:
            dropouts = [one._dropout for layer in layers for one in layer]
            masks = draw_masks(inputs.data, batch, hidden, dropouts)
            cell = _cells.HIGHWAY if layers[0][0].use_highway else _cells.LSTM
            directions = [[_weights.augmented_direction(one) for one in layer] for layer in layers]
            sequence, rows = packing.join(inputs.data), packing.rows
            finals: list[Any] = []
            # All the layers are one call, unless a module must run between them.
            for part in [directions] if between is None else [[layer] for layer in directions]:
                if finals and between is not None:
                    sequence = between(sequence, rows)
                first, count = len(finals) * len(part[0]), len(part) * len(part[0])
                own = states_at(state, first, count), rows, masks_at(masks, first, count)
                sequence, final = run_stack(cell, part, sequence, *own, follows_matmul=True)
                finals.append(final)
            output, (h_n, c_n) = packing.tokens(sequence), joined_states(finals)
        if spare is not None:
            h_n = torch.cat([h_n, spare[0].to(h_n.dtype)], dim=1)
            c_n = torch.cat([c_n, spare[1].to(c_n.dtype)], dim=1)
        return packing.sequence(output), (h_n, c_n)

    def _must_call(self, layer: "AugmentedLstm") -> bool:
        """Whether the layer, or a part of it, does something that the kernels would leave out."""
        if layer is not self and must_be_called(layer, AugmentedLstm):
            return True
        cell = layer.cell
        return (
            must_be_called(cell, _Cell)
            or must_be_called(cell.input_linearity, nn.Linear)
            or must_be_called(cell.state_linearity, nn.Linear)
        )

    def _call_parts(
        self,
        inputs: PackedSequence,
        packing: Packing,
        state: State | None,
        layers: Sequence[Sequence["AugmentedLstm"]],
        between: Callable[[Tensor, Rows], Tensor] | None,
    ) -> tuple[Tensor, State]:
        """Calls each layer as a module, and so only those that need it go step by step."""
        tokens = inputs.data
        finals: list[State] = []
        for index, layer in enumerate(layers):
            if index and between is not None:
                tokens = packing.tokens(between(packing.join(tokens), packing.rows))
            outputs = []
            for one in layer:
                run = one._run_steps if one is self else one
                output, final = run(packing.sequence(tokens), states_at(state, len(finals), 1))
                outputs.append(output.data)
                finals.append(final)
            tokens = torch.cat(outputs, dim=1)
        return tokens, joined_states(finals)


@stored_as("AllenNLPCell")
class _Cell(Versioned, nn.Module):
    """Holds an AugmentedLstm's parameters, under AllenNLP 2.10's names."""

    def __init__(self, input_size: int, hidden_size: int, highway: bool, bias: bool) -> None:
        super().__init__()
        self.embed_dim, self.lstm_dim = input_size, hidden_size
        self.use_highway, self.use_bias = highway, bias
        projections, gates = (6, 5) if highway else (4, 4)
        self.input_linearity = nn.Linear(input_size, projections * hidden_size, bias)
        self.state_linearity = nn.Linear(hidden_size, gates * hidden_size)
        self._initialise()

    def forward(self, x: Tensor, states: State) -> State:
        return apply_cell(self.input_linearity(x), self.state_linearity(states[0]), states[1])

    def reset_parameters(self) -> None:
        self.input_linearity.reset_parameters()  # Its bias keeps nn.Linear's values.
        self._initialise()

    def _initialise(self) -> None:
        _weights.make_orthogonal(self.input_linearity.weight, self.lstm_dim)
        _weights.make_orthogonal(self.state_linearity.weight, self.lstm_dim)
        _weights.open_forget_gate(self.state_linearity.bias, self.lstm_dim)


class AugmentedLstm(_Encoder):
    """One highway layer in one direction.

    Call it as `output, (h_n, c_n) = lstm(inputs, initial_state=None)`, with states of
    [1, batch, hidden_size]. The state may also be passed as `states`, its name in AllenNLP 2.10.

    Args:
        input_size: features of each token.
        hidden_size: features of each direction's state and output.
        go_forward: if false, each row is read from its last token to its first.
        recurrent_dropout_probability: of dropping a unit of the state that is fed back.
        use_highway: if false, the cell is a plain LSTM's.
        use_input_projection_bias: whether the input's projection has a bias.

    Example:
        >>> inputs = torch.nn.utils.rnn.pack_sequence([torch.randn(5, 8), torch.randn(2, 8)])
        >>> output, (h_n, c_n) = AugmentedLstm(8, 16, go_forward=False)(inputs)
        >>> output.data.shape, h_n.shape
        (torch.Size([7, 16]), torch.Size([1, 2, 16]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        go_forward: bool = True,
        recurrent_dropout_probability: float = 0.0,
        use_highway: bool = True,
        use_input_projection_bias: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.embed_dim, self.lstm_dim = self.input_size, self.hidden_size
        self.go_forward = self._check.flag("go_forward", go_forward)
        self.recurrent_dropout_probability = self._probability(recurrent_dropout_probability)
        self.use_highway = self._check.flag("use_highway", use_highway)
        bias = self._check.flag("use_input_projection_bias", use_input_projection_bias)
        self.cell = _Cell(self.input_size, self.hidden_size, self.use_highway, bias)

    @property
    def input_linearity(self) -> nn.Linear:
        """Where AllenNLP 0.9 keeps `cell.input_linearity`."""
        return self.cell.input_linearity

    @property
    def state_linearity(self) -> nn.Linear:
        """Where AllenNLP 0.9 keeps `cell.state_linearity`."""
        return self.cell.state_linearity

    @property
    def _dropout(self) -> float:
        return self.recurrent_dropout_probability if self.training else 0.0

    def reset_parameters(self) -> None:
        self.cell.reset_parameters()

    def forward(
        self,
        inputs: PackedSequence,
        initial_state: State | None = None,
        *,
        states: State | None = None,
    ) -> tuple[PackedSequence, State]:
        if states is not None and initial_state is not None:
            raise TypeError(f"{self._check.caller}: initial_state and states are both given")
        state = initial_state if states is None else states
        if isinstance(state, (tuple, list)) and state:
            h_0, c_0 = _arguments.pair("initial_state", state, self._check)
            state = (h_0[None], c_0[None]) if h_0.dim() == c_0.dim() == 2 else state
        return self._run(inputs, state, [[self]])

    def _run_steps(
        self, inputs: PackedSequence, state: State | None
    ) -> tuple[PackedSequence, State]:
        batch = int(inputs.batch_sizes[0])
        masks = draw_masks(inputs.data, batch, self.hidden_size, [self._dropout])
        mask = None if masks is None else masks[0]
        return run_steps(self.cell, inputs, state, self.hidden_size, mask, not self.go_forward)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Moves AllenNLP 0.9's keys under `cell.`, in `load_state_dict`'s own copy of the dict."""
        old = f"{prefix}input_linearity.", f"{prefix}state_linearity."
        for key in [key for key in state_dict if key.startswith(old)]:
            moved = f"{prefix}cell.{key.removeprefix(prefix)}"
            if moved not in state_dict:
                state_dict[moved] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        dropout = self.recurrent_dropout_probability
        return f"go_forward={self.go_forward}, recurrent_dropout_probability={dropout}"


class StackedAlternatingLstm(_Encoder):
    """A stack of `AugmentedLstm` layers, of which the even ones run forward.

    Call it as `output, (h_n, c_n) = lstm(inputs, initial_state=None)`, with states of
    [num_layers, batch, hidden_size].

    Args:
        input_size: features of each token.
        hidden_size: features of each direction's state and output.
        num_layers: layers in the stack.
        recurrent_dropout_probability: of dropping a unit of the state that is fed back.
        use_highway: if false, the cell is a plain LSTM's.
        use_input_projection_bias: whether the input's projection has a bias.

    Example:
        >>> inputs = torch.nn.utils.rnn.pack_sequence([torch.randn(5, 8), torch.randn(2, 8)])
        >>> output, state = StackedAlternatingLstm(8, 16, 4)(inputs)
        >>> output.data.shape, state[0].shape
        (torch.Size([7, 16]), torch.Size([4, 2, 16]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        recurrent_dropout_probability: float = 0.0,
        use_highway: bool = True,
        use_input_projection_bias: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.num_layers = _arguments.size("num_layers", num_layers, self._check)
        options = (
            self._probability(recurrent_dropout_probability),
            self._check.flag("use_highway", use_highway),
            self._check.flag("use_input_projection_bias", use_input_projection_bias),
        )
        for n in range(self.num_layers):
            features = hidden_size if n else input_size
            self.add_module(
                f"layer_{n}", AugmentedLstm(features, hidden_size, n % 2 == 0, *options)
            )

    @property
    def lstm_layers(self) -> list[AugmentedLstm]:
        return [getattr(self, f"layer_{n}") for n in range(self.num_layers)]

    def forward(
        self, inputs: PackedSequence, initial_state: State | None = None
    ) -> tuple[PackedSequence, State]:
        return self._run(inputs, initial_state, [[layer] for layer in self.lstm_layers])


@stored_as("AllenNLPDropout")
class _LayerDropout(Versioned, nn.Dropout):
    def forward(self, input: Tensor, rows: Rows) -> Tensor:  # type: ignore[override]
        return variational_dropout(input, rows, self.p) if self.training else input


class StackedBidirectionalLstm(_Encoder):
    """A stack with a forward and a backward `AugmentedLstm` in each layer, and no input bias.

    Call it as `output, (h_n, c_n) = lstm(inputs, initial_state=None)`. The two directions share an
    initial state of [num_layers, batch, hidden_size]. The final one has twice as many entries:
    forward 0, backward 0, forward 1, and so on.

    Args:
        input_size: features of each token.
        hidden_size: features of each direction's state and output.
        num_layers: layers in the stack.
        recurrent_dropout_probability: of dropping a unit of the state that is fed back.
        layer_dropout_probability: of dropping a feature between layers, for a whole row.
        use_highway: if false, the cell is a plain LSTM's.

    Example:
        >>> inputs = torch.nn.utils.rnn.pack_sequence([torch.randn(5, 8), torch.randn(2, 8)])
        >>> output, state = StackedBidirectionalLstm(8, 16, 3)(inputs)
        >>> output.data.shape, state[0].shape
        (torch.Size([7, 32]), torch.Size([6, 2, 16]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        recurrent_dropout_probability: float = 0.0,
        layer_dropout_probability: float = 0.0,
        use_highway: bool = True,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.num_layers = _arguments.size("num_layers", num_layers, self._check)
        self.bidirectional = True
        recurrent = self._probability(recurrent_dropout_probability)
        between = self._probability(layer_dropout_probability, "layer_dropout_probability")
        highway = self._check.flag("use_highway", use_highway)
        for n in range(self.num_layers):
            features = 2 * self.hidden_size if n else input_size
            for way in "forward", "backward":
                layer = AugmentedLstm(
                    features, hidden_size, way == "forward", recurrent, highway, False
                )
                self.add_module(f"{way}_layer_{n}", layer)
        self.layer_dropout = _LayerDropout(between)

    @property
    def lstm_layers(self) -> list[list[AugmentedLstm]]:
        return [
            [getattr(self, f"forward_layer_{n}"), getattr(self, f"backward_layer_{n}")]
            for n in range(self.num_layers)
        ]

    def forward(
        self, inputs: PackedSequence, initial_state: State | None = None
    ) -> tuple[PackedSequence, State]:
        return self._run(inputs, initial_state, self.lstm_layers, self.layer_dropout)


class AlternatingHighwayLSTM(_Encoder):
    """The alternating stack of AllenNLP 0.8's CUDA extension, with one flat `weight` and `bias`.

    Call it as `output, _ = lstm(inputs)`. It ignores an initial state and returns no final one.
    Its dropout mask multiplies each layer's output as well as the state that is fed back.

    Args:
        input_size: features of each token.
        hidden_size: features of each direction's state and output.
        num_layers: layers in the stack.
        recurrent_dropout_probability: of dropping a unit of the state that is fed back.

    Example:
        >>> inputs = torch.nn.utils.rnn.pack_sequence([torch.randn(5, 8), torch.randn(2, 8)])
        >>> output, state = AlternatingHighwayLSTM(8, 16, 4)(inputs)
        >>> output.data.shape, state
        (torch.Size([7, 16]), None)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        recurrent_dropout_probability: float = 0,
    ) -> None:
        super().__init__(input_size, hidden_size)
        self.num_layers = _arguments.size("num_layers", num_layers, self._check)
        self.recurrent_dropout_probability = self._probability(recurrent_dropout_probability)
        shapes = _weights.flat_shapes(self.input_size, self.hidden_size, self.num_layers)
        self.weight = nn.Parameter(torch.empty(sum(rows * columns for rows, columns in shapes)))
        self.bias = nn.Parameter(torch.empty(self.num_layers * 5 * self.hidden_size))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight_ih, weight_hh, _, bias, *_ in _weights.flat_directions(self):
            assert bias is not None
            _weights.make_orthogonal(weight_ih, self.hidden_size)
            _weights.make_orthogonal(weight_hh, self.hidden_size)
            _weights.open_forget_gate(bias, self.hidden_size)

    def forward(
        self, inputs: PackedSequence, initial_state: object = None
    ) -> tuple[PackedSequence, None]:
        packing = self._packing(inputs)
        probability = self.recurrent_dropout_probability if self.training else 0.0
        sequence, rows = packing.join(inputs.data), packing.rows
        masks = draw_masks(
            sequence, packing.batch, self.hidden_size, [probability] * self.num_layers
        )
        layers = [[direction] for direction in _weights.flat_directions(self)]
        dropout = dropout_by(masks, probability, sequence, rows)
        sequence, _ = run_stack(
            _cells.HIGHWAY, layers, sequence, None, rows, masks, dropout, follows_matmul=True
        )
        return packing.sequence(packing.tokens(sequence)), None

    def extra_repr(self) -> str:
        return (
            f"{self.input_size}, {self.hidden_size}, num_layers={self.num_layers}, "
            f"recurrent_dropout_probability={self.recurrent_dropout_probability}"
        )
