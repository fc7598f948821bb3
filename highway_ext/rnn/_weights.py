"""Reads and initialises a layer's parameters, in our layout and in AllenNLP's."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.models import refreshed
from ._cells import wide_dtype
from ._stack import Direction

NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def named_direction(holder: Any, suffix: str, reverse: bool) -> Direction:
    """The parameters that are named as in `nn.LSTM` or `nn.LSTMCell`, with this suffix."""
    return Direction(
        getattr(holder, "weight_ih" + suffix),
        getattr(holder, "weight_hh" + suffix),
        getattr(holder, "bias_ih" + suffix, None),
        getattr(holder, "bias_hh" + suffix, None),
        reverse,
    )


def register_direction(
    holder: nn.Module, suffix: str, shapes: list[tuple[int, int]], bias: bool, **options: Any
) -> None:
    """Adds what `named_direction` reads, uninitialised, given the shapes of the two weights."""
    biases = [shape[:1] for shape in shapes if bias]
    for name, shape in zip(NAMES, [*shapes, *biases], strict=False):
        holder.register_parameter(name + suffix, nn.Parameter(torch.empty(shape, **options)))


def augmented_direction(layer: Any) -> Direction:
    """The parameters of an `AugmentedLstm`: AllenNLP 0.9's, 2.10's or ours."""
    cell = getattr(layer, "cell", layer)
    input, state = refreshed(cell.input_linearity), refreshed(cell.state_linearity)
    return Direction(input.weight, state.weight, input.bias, state.bias, not layer.go_forward)


def flat_shapes(input_size: int, hidden: int, layers: int) -> list[tuple[int, int]]:
    """The matrices in an `AlternatingHighwayLSTM`'s weight: W_ih^T and W_hh^T of each layer."""
    features = [input_size] + [hidden] * (layers - 1)
    return [shape for size in features for shape in ((size, 6 * hidden), (hidden, 5 * hidden))]


def flat_directions(module: Any) -> list[Direction]:
    """Each layer of an `AlternatingHighwayLSTM`, as views of its flat parameters."""
    shapes = flat_shapes(module.input_size, module.hidden_size, module.num_layers)
    pieces = module.weight.split([rows * columns for rows, columns in shapes])
    weights = [piece.view(shape).t() for piece, shape in zip(pieces, shapes, strict=True)]
    return [
        Direction(weights[2 * layer], weights[2 * layer + 1], None, bias, layer % 2 == 1)
        for layer, bias in enumerate(module.bias.split(5 * module.hidden_size))
    ]


@torch.no_grad()
def make_orthogonal(weight: Tensor, hidden: int) -> None:
    """Makes each gate's block of a [gates * hidden, any] weight orthogonal."""
    if weight.is_meta:  # A QR decomposition there would import the compiler, which takes seconds.
        return
    for block in weight.split(hidden):  # There is no 16-bit QR decomposition.
        wide = block.new_empty(block.shape, dtype=wide_dtype(block.dtype))
        block.copy_(nn.init.orthogonal_(wide))


@torch.no_grad()
def open_forget_gate(bias: Tensor, hidden: int) -> None:
    """Sets a recurrent bias to one in the forget gate's block, and to zero elsewhere."""
    bias.zero_()[hidden : 2 * hidden] = 1
