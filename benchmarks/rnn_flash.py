"""Our LSTM beside FlashRNN's fused kernel, where that package is installed."""

from collections.abc import Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from highway_ext import LSTM

from . import apart, lstm, measure
from .rnn_pair import Pair
from .tables import Table, comparison

SHAPES = [
    lstm.Shape(1, size, size, batch, 1024) for size, batch in [(256, 32), (512, 64), (768, 16)]
]


def _run_flashrnn(layer: Any, input: Tensor) -> tuple[Tensor]:
    """It takes the input's projections, batch-first, and one bias. The layer is one head."""
    projected = F.linear(input, layer.weight_ih_l0).transpose(0, 1).unflatten(2, (4, 1, -1))
    bias = (layer.bias_ih_l0 + layer.bias_hh_l0).view(4, 1, -1)
    recurrent = layer.weight_hh_l0.unflatten(0, (4, 1, -1))
    states, _ = import_module("flashrnn").flashrnn(projected, recurrent, bias, backend="cuda_fused")
    return (states[0, :, :, 0].transpose(0, 1),)


def _times(shape: lstm.Shape, device: str) -> list[tuple[float, ...]]:
    pair = Pair(LSTM, shape, device, torch.bfloat16)
    theirs = partial(_run_flashrnn, pair.theirs)
    works = [
        (pair.work(mode, pair.ours), pair.work(mode, pair.theirs, theirs)) for mode in lstm.MODES
    ]
    pair.assert_alike(*(work() for work in works[0]))
    works[1][1]()  # It compiles now, while the other shapes do.
    with apart.turn():
        return [tuple(map(measure.gpu_ms, both)) for both in works]


def against_flashrnn(device: str) -> Iterator[Table]:
    for shape in SHAPES:
        Pair(LSTM, shape, device, torch.bfloat16).check()
    if find_spec("flashrnn") is None:
        return
    found = apart.each_apart(partial(_times, device=device), SHAPES)
    times = {
        mode: {f"{s.hidden}, {s.batch}": row[index] for s, row in zip(SHAPES, found, strict=True)}
        for index, mode in enumerate(lstm.MODES)
    }
    table = comparison("ms", *lstm.by_mode(times, "FlashRNN"))
    yield Table("rnn.flashrnn", "LSTM, bfloat16, without graphs", *table, ["flashrnn"])
