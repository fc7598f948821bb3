"""The HighwayLSTM module."""

from collections.abc import Sequence
from typing import Any, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._loader import require_support
from . import _checks
from ._function import prepare_lengths, run_layer, wide_dtype
from ._packing import Unpacked

State = tuple[Tensor, Tensor]
Lengths = Tensor | Sequence[int] | int

_PARAMETERS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class HighwayLSTM(nn.Module):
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

    Call it as `output, (h_n, c_n) = lstm(input, hx=None, lengths=None)`, where D is 2 when
    bidirectional and 1 otherwise:
        input: [steps, batch, input_size], [steps, input_size] or a `PackedSequence`.
        hx: `(h_0, c_0)`, each [num_layers * D, batch, hidden_size]; zeros by default.
        lengths: the number of tokens in each row of padded input, in any order.
        output: like the input, with D * hidden_size features, and zero past a row's length.
        h_n, c_n: the state after each row's last step, shaped like `h_0`.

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
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size = _checks.size("input_size", input_size)
        self.hidden_size = _checks.size("hidden_size", hidden_size)
        self.num_layers = _checks.size("num_layers", num_layers)
        self.direction = _checks.check.choice("direction", direction, _checks.DIRECTIONS)
        self.highway = _checks.check.flag("highway", highway)
        self.bias = _checks.check.flag("bias", bias)
        self.batch_first = _checks.check.flag("batch_first", batch_first)
        self.dropout = _checks.probability("dropout", dropout)
        self.recurrent_dropout = _checks.probability("recurrent_dropout", recurrent_dropout)
        _checks.dtype(dtype)

        hidden = self.hidden_size
        input_rows, recurrent_rows = (6 * hidden, 5 * hidden) if highway else (4 * hidden,) * 2
        for layer in range(self.num_layers):
            features = self._directions * hidden if layer else self.input_size
            shapes = (input_rows, features), (recurrent_rows, hidden), input_rows, recurrent_rows
            for suffix, _ in self._passes(layer):
                for name, shape in zip(_PARAMETERS, shapes[: 4 if bias else 2], strict=False):
                    values = torch.empty(shape, device=device, dtype=dtype)
                    self.register_parameter(name + suffix, nn.Parameter(values))
        self.reset_parameters()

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
            blocks = parameter.split(self.hidden_size)
            if name.startswith("weight"):
                for block in blocks:  # There is no 16-bit QR decomposition.
                    wide = torch.empty_like(block, dtype=wide_dtype(block.dtype))
                    block.copy_(nn.init.orthogonal_(wide))
            else:
                parameter.zero_()
                if name.startswith("bias_hh"):
                    blocks[1].fill_(1)

    def flatten_parameters(self) -> None:
        """Does nothing, so that code written for `nn.LSTM` can go on calling it."""

    @overload
    def forward(
        self, input: Tensor, hx: State | None = None, lengths: Lengths | None = None
    ) -> tuple[Tensor, State]: ...

    @overload
    def forward(
        self, input: PackedSequence, hx: State | None = None, lengths: None = None
    ) -> tuple[PackedSequence, State]: ...

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: State | None = None,
        lengths: Lengths | None = None,
    ) -> tuple[Tensor | PackedSequence, State]:
        _checks.input(input, lengths)
        states = self.num_layers * self._directions
        if isinstance(input, PackedSequence):
            require_support("HighwayLSTM: input", input.data)
            unpacked = Unpacked(input)
            _checks.state(hx, (states, len(unpacked.lengths), self.hidden_size))
            output, state = self._run_stack(unpacked.input, hx, unpacked.lengths)
            return unpacked.pack(output), state

        require_support("HighwayLSTM: input", input)
        batched = input.dim() == 3
        if batched:
            input = input.transpose(0, 1) if self.batch_first else input
            _checks.state(hx, (states, input.shape[1], self.hidden_size))
        else:
            _checks.state(hx, (states, self.hidden_size))
            input = input.unsqueeze(1)
            hx = None if hx is None else (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
        if lengths is not None:
            lengths = _checks.lengths(lengths)
            lengths = prepare_lengths(lengths if batched else lengths.flatten(), input.detach())
        output, (h_n, c_n) = self._run_stack(input, hx, lengths)
        if not batched:
            return output.squeeze(1), (h_n.squeeze(1), c_n.squeeze(1))
        return output.transpose(0, 1) if self.batch_first else output, (h_n, c_n)

    def _run_stack(
        self, input: Tensor, hx: State | None, lengths: Tensor | None
    ) -> tuple[Tensor, State]:
        autocast = _autocast_dtype(input)
        masks = self._draw_masks(input)
        final_h: list[Tensor] = []
        final_c: list[Tensor] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                input = F.dropout(input, self.dropout)
            input = _cast(input, autocast)
            outputs = []
            for suffix, reverse in self._passes(layer):
                index = len(final_h)
                others = [getattr(self, name + suffix, None) for name in _PARAMETERS]
                others += [None, None] if hx is None else [hx[0][index], hx[1][index]]
                tensors = [input, *(_cast(tensor, autocast) for tensor in others)]
                mask = None if masks is None else masks[index]
                output, h_n, c_n = run_layer(tensors, lengths, mask, self.highway, reverse)
                outputs.append(output)
                final_h.append(h_n)
                final_c.append(c_n)
            input = torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]
        return input, (torch.stack(final_h), torch.stack(final_c))

    def _draw_masks(self, input: Tensor) -> Tensor | None:
        if not (self.training and self.recurrent_dropout):
            return None
        shape = self.num_layers * self._directions, input.shape[1], self.hidden_size
        return F.dropout(
            input.new_ones(shape, dtype=wide_dtype(input.dtype)), self.recurrent_dropout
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
        }
        changed = (name for name, default in defaults.items() if getattr(self, name) != default)
        options = (f", {name}={getattr(self, name)!r}" for name in changed)
        return f"{self.input_size}, {self.hidden_size}{''.join(options)}"


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    device = input.device.type
    enabled = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if enabled else None


def _cast(tensor: Any, dtype: torch.dtype | None) -> Any:
    """Casts as autocast does: float64 and integer tensors are left alone."""
    if dtype is None or tensor is None or not tensor.is_floating_point():
        return tensor
    return tensor if tensor.dtype == torch.float64 else tensor.to(dtype)
