"""Times LSTM and GRU beside PyTorch's, and prints tables: `python -m benchmarks.rnn`."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from highway_ext import GRU, LSTM, restore_rnns
from highway_ext.rnn import _paths
from tests.rnn import harness
from tests.rnn.layers import as_hx, tensors_of

from . import lstm, measure, rnn_models
from .measure import Work
from .rnn_cpu import RESETS_PER_TOKEN, SHAPES, Shape, Shapes, loop_with_resets, on_cpu
from .suites import Suite, command
from .tables import Table, comparison, ratio

# Hidden size, layers and batch.
STEP_SIZES = [(128, 1, 1), (256, 1, 8), (256, 1, 4096), (640, 2, 1), (640, 2, 32)]
STEP_SIZES += [(1024, 3, 1), (2048, 1, 1)]
HIDDEN_SIZES = 64, 128, 256, 512, 768, 1024, 1536, 2048
BATCH_SIZES = 1, 16, 64, 256, 1024
KINDS = LSTM, GRU
_STEPS_IN_A_GRAPH = 10


class Pair:
    """One of our layers, PyTorch's with the same weights, an input and the output's gradient."""

    def __init__(self, kind: Any, shape: lstm.Shape, device: str, dtype: torch.dtype) -> None:
        torch.manual_seed(0)
        options: dict[str, Any] = {"device": device, "dtype": dtype}
        self.ours = kind(shape.features, shape.hidden, shape.layers, **options)
        self.theirs = restore_rnns(copy.deepcopy(self.ours))
        self.theirs.flatten_parameters()
        self.input = torch.randn(shape.steps, shape.batch, shape.features, **options)
        self.grad = torch.randn(shape.steps, shape.batch, shape.hidden, **options)
        sizes = [shape.features] + [shape.hidden] * (shape.layers - 1)
        peer: Any = type(self.theirs)
        self._singles = [partial(peer, size, shape.hidden, **options) for size in sizes]

    def work(self, mode: str, module: nn.Module, run: Any = None) -> Work:
        """Returns the output, and in training also the gradients of the input and parameters."""
        call = run or module
        if mode == "inference":
            return torch.no_grad()(lambda: [call(self.input)[0]])
        input = self.input.detach().requires_grad_()
        sources = [input, *module.parameters()]

        def train() -> list[Tensor]:
            output = call(input)[0]
            return [output.detach(), *torch.autograd.grad(output, sources, self.grad)]

        return train

    def by_layer(self, mode: str) -> Work:
        """PyTorch picks cuDNN's persistent kernels only for a module of one layer."""
        stack = nn.ModuleList(build() for build in self._singles)

        def run(input: Tensor) -> tuple[Tensor]:
            for layer in stack:
                input, _ = layer(input)
            return (input,)

        return self.work(mode, stack, run)

    def assert_alike(self, found: Any, expected: Any) -> None:
        """Both sides round, so they may differ by twice the tolerance."""
        allowed = 2 * harness.tolerance_for(self.ours, self.input)
        for actual, wanted in zip(found, expected, strict=True):
            harness.assert_near(actual, wanted, allowed, str(self.ours))

    def check(self, mode: str = "training") -> "Pair":
        """PyTorch's layer runs in float32, since its 16-bit gradients are less exact than ours."""
        wide = copy.deepcopy(self.theirs).float()
        expected = self.work(mode, wide, lambda input: [wide(input.float())[0].to(input.dtype)])
        self.assert_alike(self.work(mode, self.ours)(), expected())
        return self


def one_step(_: Shapes, device: str) -> Iterator[Table]:
    for kind in KINDS:
        eager, graphed = {}, {}
        for hidden, layers, batch in STEP_SIZES:
            pair = Pair(kind, lstm.Shape(layers, hidden, hidden, batch, 1), device, torch.float32)
            with torch.no_grad():
                state = as_hx(tensors_of(pair.theirs(pair.input))[1:])
                works = [partial(layer, pair.input, state) for layer in (pair.ours, pair.theirs)]
                pair.assert_alike(*(tensors_of(work()) for work in works))
                by_clock = measure.eager_ms(*works)
                in_graphs = measure.graphs_in_turns(*works, repeats=_STEPS_IN_A_GRAPH)
            name = f"{hidden}, {layers}, {batch}"
            eager[name] = {"eager: ours": 1000 * by_clock[0], "eager: PyTorch": 1000 * by_clock[1]}
            graphed[name] = {"in a graph: ours": in_graphs[0], "in a graph: PyTorch": in_graphs[1]}
        title = f"{kind.__name__}, one step with a state, float32"
        yield Table(f"rnn.step-{kind.__name__.lower()}", title, *comparison("µs", eager, graphed))


def gru_against_cudnn(_: Shapes, device: str) -> Iterator[Table]:
    times: dict[str, dict[str, dict[str, float]]] = {mode: {} for mode in lstm.MODES}
    for name, shape in lstm.SHAPES.items():
        pair = Pair(GRU, shape, device, torch.float16).check()
        for mode in lstm.MODES:
            best = min(map(measure.graph_ms, [pair.work(mode, pair.theirs), pair.by_layer(mode)]))
            ours = measure.graph_ms(pair.work(mode, pair.ours))
            times[mode][name] = {f"{mode}: ours": ours, f"{mode}: cuDNN": best}
    yield Table("rnn.gru", "GRU, float16, in CUDA graphs", *comparison("ms", *times.values()))


def host_overhead(_: Shapes, device: str) -> Iterator[Table]:
    times = {}
    for name, shape in lstm.SHAPES.items():
        work = lstm.Case(shape, device).check().ours("training")
        graphed, eager = measure.eager_ms(measure.captured(work, 1), work)
        times[name] = {"in a graph": graphed, "eager": eager}
    yield Table("rnn.host", "HighwayLSTM, float16 training, by the clock", *comparison("ms", times))


def with_resets(_: Shapes, device: str) -> Iterator[Table]:
    times: dict[Any, dict[str, dict[str, float]]] = {kind: {} for kind in KINDS}
    for kind, (name, shape) in itertools.product(KINDS, lstm.SHAPES.items()):
        pair = Pair(kind, shape, device, torch.float16)
        resets = torch.rand(shape.steps, shape.batch, device=device) < RESETS_PER_TOKEN
        cut = partial(pair.ours, resets=resets)
        with torch.no_grad():
            expected = loop_with_resets(pair.theirs, pair.input[:16], resets[:16])[0]
            pair.assert_alike([cut(pair.input)[0][:16]], [expected])
        found = measure.eager_ms(*(pair.work("training", pair.ours, run) for run in (None, cut)))
        columns = f"{kind.__name__}: without", f"{kind.__name__}: with resets"
        times[kind][name] = dict(zip(columns, found, strict=True))
    yield Table("rnn.resets", "Eager float16 training", *comparison("ms", *times.values()))


def across_sizes(_: Shapes, device: str, dtype: torch.dtype = torch.float16) -> Iterator[Table]:
    """One layer of 32 steps whose input is as wide as its state, on the kernels at every size."""
    for kind in KINDS:
        rows = [[str(hidden)] for hidden in HIDDEN_SIZES]
        for (row, hidden), batch in itertools.product(
            zip(rows, HIDDEN_SIZES, strict=True), BATCH_SIZES
        ):
            with _paths.prefer_kernels():
                pair = Pair(kind, lstm.Shape(1, hidden, hidden, batch, 32), device, dtype)
                times = [
                    [measure.graph_ms(pair.work(mode, layer)) for layer in (pair.ours, pair.theirs)]
                    for mode in lstm.MODES
                    if pair.check(mode)
                ]
            row.append(" / ".join(ratio(theirs / ours) for ours, theirs in times))
        header = ["hidden", *(f"batch {batch}" for batch in BATCH_SIZES)]
        title = f"{kind.__name__}, cuDNN's time over the kernels', in inference / training"
        yield Table(f"rnn.sizes-{kind.__name__.lower()}", title, header, rows)


SUITES: dict[str, Suite] = {
    "step": one_step,
    "models": lambda _, device: rnn_models.training_steps(device),
    "gru": gru_against_cudnn,
    "host": host_overhead,
    "resets": with_resets,
    "sizes": across_sizes,
    "cpu": on_cpu,
}


def main() -> None:
    command(__doc__, SUITES, SHAPES, "layers,hidden,batch,steps", Shape)


if __name__ == "__main__":
    main()
