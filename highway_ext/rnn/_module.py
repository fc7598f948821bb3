"""The HighwayLSTM module."""

from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.stored import Versioned
from . import _arguments, _call, _cells, _weights
from ._arguments import Lengths
from ._conversion import describe
from ._fx import Leaf, refuse_proxy
from ._network import Network
from ._stack import State

Self = TypeVar("Self", bound="HighwayLSTM")


class HighwayLSTM(Versioned, Leaf):
    """A stack of LSTM layers with highway connections and recurrent dropout, on fused kernels.

    Args:
        input_size: features of each token.
        hidden_size: features of each direction's state and output.
        num_layers: layers in the stack.
        direction: `"forward"`, `"backward"`, `"alternating"` (even layers run forward) or
            `"bidirectional"`. A backward pass starts at each row's own last token.
        highway: if false, the cell and the parameters are those of `nn.LSTM`.
        bias: if false, there are no `bias_ih` and `bias_hh`.
        batch_first: whether padded input and output are [batch, steps, ...].
        dropout: probability of dropping each output of each layer but the last.
        recurrent_dropout: probability of dropping a unit of the state that is fed back. There is
            one mask for each row, layer and direction, held over time.
        variational_dropout: if true, `dropout` too has one mask for each row, held over time.
        mask_output: if true, the recurrent dropout's mask also multiplies the layer's output.
        device: where the parameters are made.
        dtype: of the parameters: float16, bfloat16, float32 or float64.

    Example:
        >>> lstm = HighwayLSTM(8, 16, 4, direction="alternating", recurrent_dropout=0.1)
        >>> output, (h_n, c_n) = lstm(torch.randn(5, 3, 8), lengths=[2, 5, 3])
        >>> output.shape, h_n.shape
        (torch.Size([5, 3, 16]), torch.Size([4, 3, 16]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        *,
        direction: str = "forward",
        highway: bool = True,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        variational_dropout: bool = False,
        mask_output: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size = _arguments.size("input_size", input_size)
        self.hidden_size = _arguments.size("hidden_size", hidden_size)
        self.num_layers = _arguments.size("num_layers", num_layers)
        self.direction = _arguments.check.choice("direction", direction, _arguments.DIRECTIONS)
        self.highway = _arguments.check.flag("highway", highway)
        self.bias = _arguments.check.flag("bias", bias)
        self.batch_first = _arguments.check.flag("batch_first", batch_first)
        self.dropout = _arguments.probability("dropout", dropout)
        self.recurrent_dropout = _arguments.probability("recurrent_dropout", recurrent_dropout)
        self.variational_dropout = _arguments.check.flag("variational_dropout", variational_dropout)
        self.mask_output = _arguments.check.flag("mask_output", mask_output)
        self.bidirectional = self.direction == "bidirectional"
        _arguments.dtype(dtype)

        hidden = self.hidden_size
        input_rows, recurrent_rows = (6 * hidden, 5 * hidden) if highway else (4 * hidden,) * 2
        for layer in range(self.num_layers):
            features = self._directions * hidden if layer else self.input_size
            shapes = [(input_rows, features), (recurrent_rows, hidden)]
            for suffix, _ in self._passes(layer):
                _weights.register_direction(self, suffix, shapes, bias, device=device, dtype=dtype)
        self.reset_parameters()

    @classmethod
    def from_module(cls: type[Self], module: nn.Module) -> Self:
        """Converts an `nn.LSTM`, or one of AllenNLP's highway LSTMs or its drop-in.

        Args:
            module: the module to copy, which is left as it was.

        Returns:
            A HighwayLSTM with copies of the parameters, on their device and with their dtype and
            `requires_grad`, and with the module's dropout and mode. From AllenNLP's classes it is
            batch-first, and where they have no input bias it has one that is zero and frozen.

        Example:
            >>> HighwayLSTM.from_module(torch.nn.LSTM(8, 16))
            HighwayLSTM(8, 16, highway=False)
        """
        options, directions = describe(module)
        sizes = directions[0].weight_ih.shape[1], directions[0].weight_hh.shape[1]
        layers = len(directions) // (2 if options["direction"] == "bidirectional" else 1)
        lstm = cls(*sizes, layers, device="meta", **options)
        suffixes = [suffix for layer in range(layers) for suffix, _ in lstm._passes(layer)]
        for suffix, direction in zip(suffixes, directions, strict=True):
            for name, parameter in zip(_weights.NAMES, direction, strict=False):
                if isinstance(parameter, Tensor):
                    setattr(lstm, name + suffix, parameter)
        return lstm.train(module.training)

    @property
    def _directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def _passes(self, layer: int) -> list[tuple[str, bool]]:
        """For each direction of a layer: its parameters' suffix, and whether it runs backward."""
        if self.direction == "bidirectional":
            return [(f"_l{layer}", False), (f"_l{layer}_reverse", True)]
        odd = layer % 2 == 1
        return [
            (f"_l{layer}", odd if self.direction == "alternating" else self.direction != "forward")
        ]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Makes each gate's weights orthogonal, and biases zero but for a forget bias of one."""
        for name, parameter in self.named_parameters(recurse=False):
            if name.startswith("weight"):
                _weights.make_orthogonal(parameter, self.hidden_size)
            elif name.startswith("bias_hh"):
                _weights.open_forget_gate(parameter, self.hidden_size)
            else:
                parameter.zero_()

    def flatten_parameters(self) -> None:
        """Does nothing, so that code written for `nn.LSTM` can go on calling it."""

    @overload
    def forward(
        self,
        input: Tensor,
        hx: State | None = None,
        lengths: Lengths | None = None,
        *,
        resets: Tensor | None = None,
    ) -> tuple[Tensor, State]: ...

    @overload
    def forward(
        self,
        input: PackedSequence,
        hx: State | None = None,
        lengths: None = None,
        *,
        resets: Tensor | PackedSequence | None = None,
    ) -> tuple[PackedSequence, State]: ...

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        lengths: Lengths | None = None,
        *,
        resets: Tensor | PackedSequence | None = None,
    ) -> tuple[Tensor | PackedSequence, Any]:
        """Runs the stack. Below, D is 2 when it is bidirectional, and otherwise 1.

        Args:
            input: [steps, batch, input_size], [steps, input_size] or a `PackedSequence`.
            hx: `(h_0, c_0)`, each [num_layers * D, batch, hidden_size]; zeros by default.
            lengths: the number of tokens in each row of padded input, in any order.
            resets: a bool for each token, laid out like the input. Where it is true a new
                sequence starts: no state or gradient crosses from the step before.

        Returns:
            `output, (h_n, c_n)`. The output is like the input, with D * hidden_size features, and
            zero past a row's length. The states are those after each row's last step.

        Example:
            >>> output, _ = HighwayLSTM(8, 16)(torch.randn(5, 2, 8), lengths=[5, 3])
            >>> bool(output[3:, 1].any())
            False
        """
        refuse_proxy(_arguments.check, input)
        return _call.run(self._network(), input, hx, lengths, resets)

    def _network(self) -> Network:
        layers = [
            [_weights.named_direction(self, *way) for way in self._passes(layer)]
            for layer in range(self.num_layers)
        ]
        return Network(
            _arguments.check,
            _cells.HIGHWAY if self.highway else _cells.LSTM,
            layers,
            sizes=(self.hidden_size, self.hidden_size),
            batch_first=self.batch_first,
            dropout=self.dropout if self.training else 0.0,
            recurrent_dropout=self.recurrent_dropout if self.training else 0.0,
            uses_kernels=True,
            variational_dropout=self.variational_dropout,
            mask_output=self.mask_output,
        )

    def extra_repr(self) -> str:
        defaults = {
            "num_layers": 1,
            "direction": "forward",
            "highway": True,
            "bias": True,
            "batch_first": False,
            "dropout": 0.0,
            "recurrent_dropout": 0.0,
            "variational_dropout": False,
            "mask_output": False,
        }
        changed = (name for name, default in defaults.items() if getattr(self, name) != default)
        options = (f", {name}={getattr(self, name)!r}" for name in changed)
        return f"{self.input_size}, {self.hidden_size}{''.join(options)}"
