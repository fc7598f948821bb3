"""Each cell's formula in plain operations, for whatever the kernels cannot do.

The formulas use only what both a Tensor and `_onnx.Value` offer.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Cell(NamedTuple):
    """`advance` takes the input's projection, the state's projection and the state, to the next."""

    name: str
    states: tuple[str, ...]  # the names of the initial state's parts; the first is also the output
    advance: Callable[[Any, Any, Sequence[Any]], tuple[Any, ...]]
    reads_output: bool = False  # as in the kernels' CellShape


def _advance_lstm(projected: Any, recurrent: Any, state: Sequence[Any]) -> tuple[Any, Any]:
    return _gated((projected + recurrent).chunk(4, 1), state[1])


def _advance_highway(projected: Any, recurrent: Any, state: Sequence[Any]) -> tuple[Any, Any]:
    *blocks, linear = projected.chunk(6, 1)
    *gates, r = [a + b for a, b in zip(blocks, recurrent.chunk(5, 1), strict=True)]
    h, c = _gated(gates, state[1])
    return r.sigmoid() * h + (-r).sigmoid() * linear, c


def _gated(gates: Sequence[Any], c: Any) -> tuple[Any, Any]:
    i, f, g, o = gates
    c = i.sigmoid() * g.tanh() + f.sigmoid() * c
    return o.sigmoid() * c.tanh(), c


def _advance_gru(projected: Any, recurrent: Any, state: Sequence[Any]) -> tuple[Any]:
    (input_r, input_z, input_n), (h_r, h_z, h_n) = projected.chunk(3, 1), recurrent.chunk(3, 1)
    new = (input_n + (input_r + h_r).sigmoid() * h_n).tanh()
    return (new + (input_z + h_z).sigmoid() * (state[0] - new),)


LSTM = Cell("lstm", ("h_0", "c_0"), _advance_lstm)
HIGHWAY = Cell("highway", ("h_0", "c_0"), _advance_highway, reads_output=True)
GRU = Cell("gru", ("hx",), _advance_gru)
CELLS = {cell.name: cell for cell in (LSTM, HIGHWAY, GRU)}


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the cell state and of the dropout mask."""
    return torch.float64 if dtype == torch.float64 else torch.float32
