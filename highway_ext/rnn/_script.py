"""What TorchScript compiles in place of the `forward` of an LSTM or a GRU: PyTorch's operator.

TorchScript finds the overloads of `nn.LSTM.forward` by the class's name and source lines, so a
subclass cannot inherit them. These functions are in the subset of Python that it takes.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

OVERLOADS = ["_script_padded", "_script_packed"]


class Overload:
    """A method that a module has only once it is being scripted.

    If it were always there, `torch.jit.trace` would compile it too, and the module's hooks with it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, module: nn.Module | None, kind: type) -> Any:
        if module is None:
            return self
        if vars(module).get("__overloads__", {}).get("forward") != OVERLOADS:
            raise AttributeError(self._function.__name__)
        return MethodType(torch.jit.export(self._function), module)


def _zeros(like: Tensor, layers: int, bidirectional: bool, batch: int, size: int) -> Tensor:
    return like.new_zeros([layers * (2 if bidirectional else 1), batch, size])


def _refuse_recurrent_dropout(probability: float, training: bool) -> None:
    if training and probability > 0:
        raise RuntimeError(
            f"recurrent_dropout is {probability}, but TorchScript cannot train with it. "
            "Call eval(), or set it to 0 before scripting."
        )


def lstm_padded(  # type: ignore[no-untyped-def]
    self,  # noqa: ANN001
    input: Tensor,
    hx: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    _refuse_recurrent_dropout(self._script_dropout, self.training)
    layers, both, rows = self.num_layers, self.bidirectional, 0 if self.batch_first else 1
    is_batched = input.dim() != 2
    input = input if is_batched else input.unsqueeze(rows)
    if hx is None:
        size = self.proj_size if self.proj_size > 0 else self.hidden_size
        h = _zeros(input, layers, both, input.size(rows), size)
        c = _zeros(input, layers, both, input.size(rows), self.hidden_size)
    else:
        h, c = hx if is_batched else (hx[0].unsqueeze(1), hx[1].unsqueeze(1))
    self.check_forward_args(input, (h, c), None)
    options = self.bias, layers, self.dropout, self.training, both, self.batch_first
    output, h, c = torch.lstm(input, (h, c), self._flat_weights, *options)
    return (output, (h, c)) if is_batched else (output.squeeze(rows), (h[:, 0], c[:, 0]))


def lstm_packed(  # type: ignore[no-untyped-def]
    self,  # noqa: ANN001
    input: PackedSequence,
    hx: tuple[Tensor, Tensor] | None = None,
) -> tuple[PackedSequence, tuple[Tensor, Tensor]]:
    _refuse_recurrent_dropout(self._script_dropout, self.training)
    data, sizes, order, ranks = input
    layers, both = self.num_layers, self.bidirectional
    if hx is None:
        size = self.proj_size if self.proj_size > 0 else self.hidden_size
        h = _zeros(data, layers, both, int(sizes[0]), size)
        c = _zeros(data, layers, both, int(sizes[0]), self.hidden_size)
    else:
        h, c = self.permute_hidden(hx, order)
    options = self.bias, layers, self.dropout, self.training, both
    output, h, c = torch.lstm(data, sizes, (h, c), self._flat_weights, *options)
    return PackedSequence(output, sizes, order, ranks), self.permute_hidden((h, c), ranks)


def gru_padded(  # type: ignore[no-untyped-def]
    self,  # noqa: ANN001
    input: Tensor,
    hx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    _refuse_recurrent_dropout(self._script_dropout, self.training)
    layers, both, rows = self.num_layers, self.bidirectional, 0 if self.batch_first else 1
    is_batched = input.dim() != 2
    input = input if is_batched else input.unsqueeze(rows)
    if hx is None:
        h = _zeros(input, layers, both, input.size(rows), self.hidden_size)
    else:
        h = hx if is_batched else hx.unsqueeze(1)
    self.check_forward_args(input, h, None)
    options = self.bias, layers, self.dropout, self.training, both, self.batch_first
    output, h = torch.gru(input, h, self._flat_weights, *options)
    return (output, h) if is_batched else (output.squeeze(rows), h[:, 0])


def gru_packed(  # type: ignore[no-untyped-def]
    self,  # noqa: ANN001
    input: PackedSequence,
    hx: Tensor | None = None,
) -> tuple[PackedSequence, Tensor]:
    _refuse_recurrent_dropout(self._script_dropout, self.training)
    data, sizes, order, ranks = input
    layers, both = self.num_layers, self.bidirectional
    if hx is None:
        h = _zeros(data, layers, both, int(sizes[0]), self.hidden_size)
    else:
        h = self.permute_hidden(hx, order)
    self.check_forward_args(data, h, sizes)
    options = self.bias, layers, self.dropout, self.training, both
    output, h = torch.gru(data, sizes, h, self._flat_weights, *options)
    return PackedSequence(output, sizes, order, ranks), self.permute_hidden(h, ranks)
