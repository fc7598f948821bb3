"""Times HighwayLSTM beside its peers and prints Markdown tables: `python -m benchmarks.lstm`."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from highway_ext.rnn import _paths
from tests.rnn import harness, reference

from . import apart, cudnn_rnn, measure, tiers
from .measure import Work
from .suites import Suite, command
from .tables import TIMES, Table, comparison, ratio


class Shape(NamedTuple):
    layers: int
    features: int
    hidden: int
    batch: int
    steps: int
    direction: str = "alternating"


SHAPES = {
    "srl": Shape(8, 200, 300, 80, 50),
    "tagger": Shape(2, 256, 256, 32, 128),
    "mid": Shape(4, 512, 512, 64, 256),
    "wide": Shape(2, 1024, 1024, 64, 256),
    "stream": Shape(4, 256, 256, 1, 512, "forward"),
    "bulk": Shape(2, 512, 512, 512, 100),
}
HIDDEN_SIZES = 64, 128, 256, 384, 512, 640, 768, 1024, 1280, 1536, 2048
BATCH_SIZES = 1, 16, 64, 256, 1024
MODES = "inference", "training"
Shapes = dict[str, Shape]
_CHECKED_ROWS = 16


class Case:
    """Our layer, an input and the output's gradient. A shape has the same values in every dtype."""

    def __init__(
        self, shape: Shape, device: str, dtype: torch.dtype = torch.float16, ragged: bool = False
    ) -> None:
        torch.manual_seed(0)
        self.shape, self.device, self.dtype = shape, device, dtype
        layers, features, hidden, batch, steps, direction = shape
        self.outputs = hidden * (2 if direction == "bidirectional" else 1)
        lstm = harness.make_lstm(features, hidden, layers, direction=direction, device=device)
        # What both 16-bit dtypes can hold is exact in all, so one reference serves them all.
        self.lstm = lstm.bfloat16().half().to(dtype)
        self.input, self.grad = (
            torch.randn(steps, batch, size, device=device).bfloat16().half().to(dtype)
            for size in (features, self.outputs)
        )
        self.lengths = None
        if ragged:
            self.lengths = torch.randint(1, steps + 1, (batch,))
            self.lengths[0] = steps
        # Rows are independent, so a few across the batch can be checked alone.
        self.rows = torch.linspace(0, batch - 1, min(batch, _CHECKED_ROWS)).round().long()

    def run(self, input: Tensor) -> Tensor:
        if self.lengths is None:
            return self.lstm(input)[0]
        return harness.run_packed(self.lstm, input, None, self.lengths)[0]

    def expected(self) -> list[Tensor]:
        """By the reference, in the checked rows: the output, and the gradients that it gives."""
        input = self.input[:, self.rows].requires_grad_()
        lengths = None if self.lengths is None else self.lengths[self.rows]
        output, _ = reference.stack(self.lstm, input, None, lengths)
        sources = [input, *self.lstm.parameters()]
        return [output.detach(), *torch.autograd.grad(output, sources, self.grad[:, self.rows])]

    def check(self, expected: list[Tensor] | None = None) -> "Case":
        """Compares inference and training, on the whole batch, with the reference in float64."""
        expected = expected or _expected(self.shape, self.device, self.lengths is not None)
        allowed = harness.tolerance_for(self.lstm, self.input)
        with torch.no_grad():
            harness.assert_near(self.run(self.input)[:, self.rows], expected[0], allowed)
        input, grad = self.input.detach().requires_grad_(), torch.zeros_like(self.grad)
        grad[:, self.rows] = self.grad[:, self.rows]
        output = self.run(input)
        of_input, *others = torch.autograd.grad(output, [input, *self.lstm.parameters()], grad)
        names = ["output", "input's gradient", *dict(self.lstm.named_parameters())]
        found = [output[:, self.rows], of_input[:, self.rows], *others]
        for name, actual, wanted in zip(names, found, expected, strict=True):
            harness.assert_near(actual, wanted, allowed, f"{self.shape}: {name}")
        return self

    def work(self, mode: str, module: nn.Module, run: Callable[..., Any] | None = None) -> Work:
        """One forward pass, or in training that and the gradients of the input and parameters."""
        call = run or module
        if mode == "inference":
            return torch.no_grad()(lambda: call(self.input))
        input = self.input.detach().requires_grad_()
        sources = [input, *module.parameters()]
        return lambda: torch.autograd.grad(call(input)[0], sources, self.grad)

    def packed_training(self, module: nn.Module) -> Work:
        assert self.lengths is not None
        packed = pack_padded_sequence(self.input, self.lengths, enforce_sorted=False)
        grad = pack_padded_sequence(self.grad, self.lengths, enforce_sorted=False).data
        sources = [packed.data.requires_grad_(), *module.parameters()]
        return lambda: torch.autograd.grad(module(packed)[0].data, sources, grad)

    def ours(self, mode: str) -> Work:
        return self.work(mode, self.lstm)

    def loop(self, mode: str, cell: Callable[..., Any] = reference.cell) -> Work:
        return self.work(mode, self.lstm, partial(reference.stack, self.lstm, cell=cell))

    def _plain(self, features: int, layers: int) -> nn.LSTM:
        options: dict[str, Any] = {"device": self.device, "dtype": self.dtype}
        options["bidirectional"] = self.shape.direction == "bidirectional"
        # Otherwise PyTorch leaves bfloat16 weights apart, and gathers them for cuDNN at every call.
        torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)
        return nn.LSTM(features, self.shape.hidden, layers, **options)

    @cached_property
    def plain(self) -> nn.LSTM:
        return self._plain(self.shape.features, self.shape.layers)

    def cudnn(self, mode: str) -> Work:
        return self.work(mode, self.plain)

    def graph_ms_of_peers(self, mode: str) -> tuple[float, float]:
        """`nn.LSTM` at its best, and cuDNN at its best, which may be quicker still."""
        ways = (self.cudnn, self.cudnn_by_layer)[: self.shape.layers]
        best = min(measure.graph_ms(way(mode)) for way in ways)
        grad = self.grad if mode == "training" else None
        return best, min(best, cudnn_rnn.static_ms(self.plain, self.input, grad, best))

    def cudnn_by_layer(self, mode: str) -> Work:
        layers, features, *_ = self.shape
        sizes = [features] + [self.outputs] * (layers - 1)
        return self.work(mode, cudnn_rnn.LayerByLayer(self._plain(size, 1) for size in sizes))


@cache
def _expected(shape: Shape, device: str, ragged: bool) -> list[Tensor]:
    return [tensor.float() for tensor in Case(shape, device, torch.float64, ragged).expected()]


def by_mode(times: dict[str, dict[str, tuple[float, ...]]], *peers: str) -> list[Any]:
    """Groups of columns for `comparison`, from our time and each peer's, by mode and by row."""
    return [
        {
            name: {f"{mode}: {who}": time for who, time in zip(["ours", *peers], row, strict=True)}
            for name, row in times[mode].items()
        }
        for mode in MODES
    ]


def against_cudnn(
    shapes: Shapes, device: str, suite: str, dtype: torch.dtype, tf32: bool = True
) -> Iterator[Table]:
    graphed: dict[str, dict[str, tuple[float, ...]]] = {mode: {} for mode in MODES}
    eager = copy.deepcopy(graphed)
    with harness.tf32(tf32):
        for name, shape in shapes.items():
            case = Case(shape, device, dtype).check()
            for mode in MODES:
                ours, cudnn = case.ours(mode), case.cudnn(mode)
                graphed[mode][name] = measure.graph_ms(ours), *case.graph_ms_of_peers(mode)
                eager[mode][name] = measure.gpu_ms(ours), measure.gpu_ms(cudnn)
    header, rows = comparison("ms", *by_mode(graphed, "nn.LSTM", "cuDNN"))
    without = comparison("ms", *by_mode(eager, "nn.LSTM"))
    if suite != "float16":
        _, _, of_inference, _, of_training = without[1][-1]
        rows.append(["the mean without graphs", "", of_inference, "", "", of_training, ""])
    yield Table(f"lstm.{suite}", f"{suite}, in CUDA graphs", header, rows)
    if suite == "float16":
        yield Table("lstm.float16-eager", "float16, without graphs", *without)


def on_ragged_batches(shapes: Shapes, device: str) -> Iterator[Table]:
    times = {}
    for name, shape in shapes.items():
        case = Case(shape, device, ragged=True).check()
        modules = {"ours": case.lstm, "nn.LSTM": case.plain}
        times[name] = {who: measure.gpu_ms(case.packed_training(m)) for who, m in modules.items()}
    title = "float16, training on a PackedSequence, without graphs"
    yield Table("lstm.ragged", title, *comparison("ms", times))


def in_both_directions(shapes: Shapes, device: str) -> Iterator[Table]:
    both = {name: shape._replace(direction="bidirectional") for name, shape in shapes.items()}
    return against_cudnn(both, device, "bidirectional", torch.float16)


def across_sizes(_: Shapes, device: str) -> Iterator[Table]:
    """One layer of 64 steps whose input is as wide as its state."""
    cells: dict[tuple[str, int], list[str]] = {}
    for hidden, batch in itertools.product(HIDDEN_SIZES, BATCH_SIZES):
        shape = Shape(1, hidden, hidden, batch, 64)
        case = Case(shape, device).check(Case(shape, device, torch.float64).expected())
        for mode, pass_ in zip(MODES, _paths.PASSES, strict=True):
            ours, path = measure.graph_ms(case.ours(mode)), _paths.last_taken(pass_) or ""
            speed = ratio(case.graph_ms_of_peers(mode)[1] / ours)
            cells.setdefault((mode, hidden), []).append(f"{ours:.2f} {path[:2]} ({speed})")
    for mode in MODES:
        title = f"float16, {mode}, in CUDA graphs: our ms, our path, and cuDNN's time over ours"
        header = [f"{mode}: hidden", *(f"batch {batch}" for batch in BATCH_SIZES)]
        rows = [[str(hidden), *cells[mode, hidden]] for hidden in HIDDEN_SIZES]
        yield Table(f"lstm.sizes-{mode}", title, header, rows)


def _compiled_cell_ms(shape: Shape, device: str) -> float:
    case, cell = Case(shape, device), torch.compile(reference.cell, fullgraph=True, dynamic=False)
    works: Any = case.loop("training", cell), case.ours("training")
    found, expected = (work()[0] for work in works)
    harness.assert_near(found, expected, 2 * harness.tolerance_for(case.lstm, case.input))
    with apart.turn():
        # New parameters: the compiler may still tie those above to the default stream.
        return measure.graph_ms(Case(shape, device).loop("training", cell))


def against_compiled_cell(shapes: Shapes, device: str) -> Iterator[Table]:
    cases = [Case(shape, device).check() for shape in shapes.values()]
    peers = apart.each_apart(partial(_compiled_cell_ms, device=device), [*shapes.values()])
    ours = [measure.graph_ms(case.ours("training")) for case in cases]
    times = {
        name: {"ours": a, "compiled cell": b}
        for name, a, b in zip(shapes, ours, peers, strict=True)
    }
    yield Table("lstm.compiled", "float16, training, in CUDA graphs", *comparison("ms", times))


def _training_ms(shapes: Shapes, device: str) -> dict[str, float]:
    cases = {name: Case(shape, device).check() for name, shape in shapes.items()}
    with apart.turn():
        return {name: measure.graph_ms(case.ours("training")) for name, case in cases.items()}


def on_each_tier(shapes: Shapes, device: str) -> Iterator[Table]:
    ours = tiers.on_each(partial(_training_ms, shapes, device))
    times = {
        name: {"cuDNN": Case(shape, device).graph_ms_of_peers("training")[1]}
        | {tier: own[name] for tier, own in ours.items()}
        for name, shape in shapes.items()
    }
    title = "float16, training, in CUDA graphs, with each tier forced"
    yield Table("lstm.tiers", title, *comparison("ms", times, inverse=True))


@torch.no_grad()
def _checked_by_our_float64(case: Case) -> Case:
    """For sequences that would take the reference too long. float64 has kernels of its own."""
    expected, _ = copy.deepcopy(case.lstm).double()(case.input[:, case.rows].double())
    allowed = harness.tolerance_for(case.lstm, case.input)
    harness.assert_near(case.run(case.input)[:, case.rows], expected, allowed)
    return case


def memory_and_growth(shapes: Shapes, device: str) -> Iterator[Table]:
    rows = []
    for name, shape in shapes.items():
        case = Case(shape, device).check()
        longer = _checked_by_our_float64(Case(shape._replace(steps=10 * shape.steps), device))
        works = case.ours("training"), longer.ours("training"), case.cudnn("training")
        ours, grown, theirs = map(measure.peak_megabytes, works)
        slower = measure.graph_ms(works[1]) / measure.graph_ms(works[0])
        growth = (f"{factor:.1f}{TIMES}" for factor in (grown / ours, slower))
        rows.append([name, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}", *growth])
    header = ["MB", "ours", "nn.LSTM", "ratio"]
    header += [f"{what} at 10{TIMES} the steps" for what in ("memory", "time")]
    yield Table("lstm.memory", "float16, training: peak memory, and growth", header, rows)


def on_cpu(shapes: Shapes, device: str) -> Iterator[Table]:
    times: dict[str, dict[str, tuple[float, ...]]] = {mode: {} for mode in MODES}
    for name, shape in shapes.items():
        case = Case(shape, device, torch.float32).check()
        for mode in MODES:
            times[mode][name] = measure.cpu_ms(case.ours(mode)), measure.cpu_ms(case.loop(mode))
    yield Table("lstm.cpu", "CPU, float32", *comparison("ms", *by_mode(times, "loop")))


SUITES: dict[str, Suite] = {
    "float16": partial(against_cudnn, suite="float16", dtype=torch.float16),
    "bfloat16": partial(against_cudnn, suite="bfloat16", dtype=torch.bfloat16),
    "tf32": partial(against_cudnn, suite="tf32", dtype=torch.float32),
    "float32": partial(against_cudnn, suite="float32", dtype=torch.float32, tf32=False),
    "ragged": on_ragged_batches,
    "bidirectional": in_both_directions,
    "sizes": across_sizes,
    "tiers": on_each_tier,
    "compiled": against_compiled_cell,
    "memory": memory_and_growth,
    "cpu": on_cpu,
}


def main() -> None:
    command(__doc__, SUITES, SHAPES, "layers,input,hidden,batch,steps", Shape)


if __name__ == "__main__":
    main()
