"""Times LSTM and GRU beside PyTorch's, and prints tables: `python -m benchmarks.rnn`."""

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from highway_ext import GRU, LSTM
from highway_ext.rnn import _paths
from tests.rnn import harness
from tests.rnn.layers import as_hx, errors_from_float64, tensors_of

from . import lstm, measure, rnn_flash, rnn_models
from .rnn_cpu import RESETS_PER_TOKEN, SHAPES, Shape, Shapes, loop_with_resets, on_cpu
from .rnn_pair import Pair
from .suites import Suite, command
from .tables import Table, comparison, ratio

# Hidden size, layers and batch.
STEP_SIZES = [(128, 1, 1), (256, 1, 8), (256, 1, 4096), (640, 2, 1), (640, 2, 32)]
STEP_SIZES += [(1024, 3, 1), (2048, 1, 1)]
# Hidden size and proj_size; and the batch and the steps of those layers.
PROJECTIONS = (1024, 256), (2048, 640), (4096, 512)
PROJECTED_TOKENS = 32, 128
FLOAT32_HIDDEN_SIZES = 32, 64, 128, 192, 256, 512, 1024
KINDS = LSTM, GRU
_STEPS_IN_A_GRAPH = 10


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


def _in_graphs(pairs: Iterable[tuple[str, Pair]]) -> tuple[list[str], list[list[str]]]:
    times: dict[str, dict[str, tuple[float, ...]]] = {mode: {} for mode in lstm.MODES}
    for name, pair in pairs:
        pair.check()
        for mode in lstm.MODES:
            times[mode][name] = pair.graph_ms(mode)
    return comparison("ms", *lstm.by_mode(times, "cuDNN"))


def gru_against_cudnn(_: Shapes, device: str) -> Iterator[Table]:
    pairs = ((name, Pair(GRU, shape, device, torch.half)) for name, shape in lstm.SHAPES.items())
    yield Table("rnn.gru", "GRU, float16, in CUDA graphs", *_in_graphs(pairs))


def with_projections(_: Shapes, device: str) -> Iterator[Table]:
    def pairs() -> Iterator[tuple[str, Pair]]:
        for dtype, (hidden, size) in itertools.product([torch.half, torch.bfloat16], PROJECTIONS):
            shape = lstm.Shape(1, size, hidden, *PROJECTED_TOKENS)
            name = f"{hidden}/{size}, {str(dtype).removeprefix('torch.')}"
            yield name, Pair(LSTM, shape, device, dtype, proj_size=size)

    yield Table("rnn.projected", "LSTM with a proj_size, in CUDA graphs", *_in_graphs(pairs()))


def float32_errors(_: Shapes, device: str) -> Iterator[Table]:
    rows = []
    with harness.tf32(False):
        for name, shape in lstm.SHAPES.items():
            pair = Pair(LSTM, shape, device, torch.float32).check()
            ours, theirs = errors_from_float64(pair.ours, pair.input, pair.grad)
            worst = max(range(1, len(ours)), key=lambda index: ours[index] / theirs[index])
            cells = [
                (f"{theirs[i]:.1e}", f"{ours[i]:.1e} ({ratio(ours[i] / theirs[i])})")
                for i in (0, worst)
            ]
            rows.append([name, *itertools.chain(*cells)])
    header = [f"{what}: {who}" for what in ("output", "gradient") for who in ("cuDNN", "ours")]
    yield Table("rnn.errors", "float32 without TF32: errors", ["error", *header], rows)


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


def _table_of_sizes(suite: str, kind: type, rows: list[list[str]]) -> Table:
    header = ["hidden", *(f"batch {batch}" for batch in lstm.BATCH_SIZES)]
    title = f"{kind.__name__}, cuDNN's time over the kernels', in inference / training"
    return Table(f"{suite}-{kind.__name__.lower()}", title, header, rows)


def across_sizes(_: Shapes, device: str, dtype: torch.dtype = torch.float16) -> Iterator[Table]:
    """One layer of 64 steps whose input is as wide as its state, on the kernels at every size."""
    for kind in KINDS:
        rows = {hidden: [str(hidden)] for hidden in lstm.HIDDEN_SIZES}
        for hidden, batch in itertools.product(rows, lstm.BATCH_SIZES):
            with _paths.prefer_kernels():
                pair = Pair(kind, lstm.Shape(1, hidden, hidden, batch, 64), device, dtype)
                times = [pair.check(mode).graph_ms(mode) for mode in lstm.MODES]
            rows[hidden].append(" / ".join(ratio(theirs / ours) for ours, theirs in times))
        yield _table_of_sizes("rnn.sizes", kind, [*rows.values()])


def across_sizes_in_float32(_: Shapes, device: str) -> Iterator[Table]:
    """The same without TF32, against the module that a plain call could be left to."""
    for kind in KINDS:
        rows = {hidden: [str(hidden)] for hidden in FLOAT32_HIDDEN_SIZES}
        for hidden, batch in itertools.product(rows, lstm.BATCH_SIZES):
            with _paths.prefer_kernels(), harness.tf32(False):
                pair = Pair(
                    kind, lstm.Shape(1, hidden, hidden, batch, 64), device, torch.float32
                ).check()
                times = [
                    [measure.graph_ms(pair.work(mode, each)) for each in (pair.ours, pair.theirs)]
                    for mode in lstm.MODES
                ]
            rows[hidden].append(" / ".join(ratio(theirs / ours) for ours, theirs in times))
        yield _table_of_sizes("rnn.float32", kind, [*rows.values()])


SUITES: dict[str, Suite] = {
    "step": one_step,
    "models": lambda _, device: rnn_models.training_steps(device),
    "gru": gru_against_cudnn,
    "projected": with_projections,
    "errors": float32_errors,
    "flashrnn": lambda _, device: rnn_flash.against_flashrnn(device),
    "host": host_overhead,
    "resets": with_resets,
    "sizes": across_sizes,
    "float32": across_sizes_in_float32,
    "cpu": on_cpu,
}


def main() -> None:
    command(__doc__, SUITES, SHAPES, "layers,hidden,batch,steps", Shape)


if __name__ == "__main__":
    main()
