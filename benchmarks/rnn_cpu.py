"""Times LSTM and GRU beside PyTorch's on the CPU."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from highway_ext import GRU, LSTM, restore_rnns
from tests.rnn import harness
from tests.rnn.layers import as_hx, tensors_of

from . import measure
from .measure import Work
from .tables import Table, comparison, figure, ratio


class Shape(NamedTuple):
    layers: int
    hidden: int
    batch: int
    steps: int


SHAPES = {
    ",".join(map(str, shape)): Shape(*shape)
    for shape in [
        (1, 128, 1, 1),
        (1, 512, 1, 1),
        (2, 64, 8, 12),
        (1, 128, 32, 128),
        (2, 256, 32, 50),
    ]
}
Shapes = dict[str, Shape]
Side = tuple[nn.Module, Callable[[], Any]]  # a layer, and a call of it
_TURNS = 15
RESETS_PER_TOKEN = 0.05


def _layers(kind: type[nn.Module], shape: Shape) -> tuple[nn.Module, nn.Module]:
    ours = kind(shape.hidden, shape.hidden, shape.layers)
    return ours, restore_rnns(copy.deepcopy(ours))


def _training(layer: nn.Module, call: Callable[[], Any]) -> list[Tensor]:
    output = tensors_of(call())[0]
    return [output, *torch.autograd.grad(output.sum(), list(layer.parameters()))]


def _check(shape: Shape, ours: Side, theirs: Side) -> None:
    terms = max(5 * shape.hidden, shape.steps * shape.batch)
    allowed = harness.tolerance(torch.float32, "cpu", (shape.steps + 1) * shape.layers, terms)
    for found, expected in zip(_training(*ours), _training(*theirs), strict=True):
        harness.assert_near(found, expected, allowed, str(shape))


def _in_turns(*works: Work) -> list[float]:
    # One thread's time on the processor is what the clock would show on an idle machine.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    turns = [[measure.cpu_ms(w, 1, turn == 0, clock) for w in works] for turn in range(_TURNS)]
    return [min(times) for times in zip(*turns, strict=True)]


def _converted(shapes: Shapes) -> Table:
    columns = list(itertools.product([LSTM, GRU], ["padded", "packed"]))
    rows: list[list[str]] = []
    for name, shape in shapes.items():
        lengths = torch.randint(1, shape.steps + 1, (shape.batch,))
        lengths[0] = shape.steps
        padded = torch.randn(shape.steps, shape.batch, shape.hidden)
        inputs = {"padded": padded, "packed": pack_padded_sequence(padded, lengths, False, False)}
        inference, training = [f"{name}: inference"], [f"{name}: training"]
        for kind, form in columns:
            sides = [(layer, partial(layer, inputs[form])) for layer in _layers(kind, shape)]
            _check(shape, *sides)
            for row, works in (
                (inference, [torch.no_grad()(call) for _, call in sides]),
                (training, [partial(_training, *side) for side in sides]),
            ):
                after, before = _in_turns(*works)
                row.append(f"{figure(after)} ({ratio(before / after)})")
        rows += inference, training
    header = ["ms", *(f"{kind.__name__}, {form}" for kind, form in columns)]
    return Table("rnn.cpu", "CPU, float32, after accelerate_rnns", header, rows)


def loop_with_resets(layer: nn.Module, input: Tensor, resets: Tensor) -> tuple[Tensor, Any]:
    outputs, hx = [], None
    for step, kept in enumerate(~resets[1:, :, None], 1):
        output, *state = tensors_of(layer(input[step - 1 : step], hx))
        outputs.append(output)
        hx = as_hx([part * kept for part in state])
    last, hx = layer(input[-1:], hx)
    return torch.cat([*outputs, last]), hx


def _with_resets(shapes: Shapes) -> Table:
    times = {}
    for kind, (name, shape) in itertools.product([LSTM, GRU], shapes.items()):
        ours, theirs = _layers(kind, shape)
        input = torch.randn(shape.steps, shape.batch, shape.hidden)
        resets = torch.rand(shape.steps, shape.batch) < RESETS_PER_TOKEN
        sides: dict[str, Side] = {
            "with resets": (ours, partial(ours, input, resets=resets)),
            "the loop": (theirs, partial(loop_with_resets, theirs, input, resets)),
            "without resets": (ours, partial(ours, input)),
        }
        _check(shape, sides["with resets"], sides["the loop"])
        found = _in_turns(*(partial(_training, *side) for side in sides.values()))
        times[f"{kind.__name__} {name}"] = dict(zip(sides, found, strict=True))
    return Table("rnn.cpu-resets", "CPU, float32, training with resets", *comparison("ms", times))


def on_cpu(shapes: Shapes, device: str) -> Iterator[Table]:
    yield _converted(shapes)
    yield _with_resets(shapes)
