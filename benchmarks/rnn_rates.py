"""Fits this card's lines of csrc/rnn/cuda/rates.cpp: `python -m benchmarks.rnn_rates`.

It times the likely plans of many layers, which takes under a minute.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from highway_ext import GRU, LSTM, HighwayLSTM, native
from highway_ext.rnn import _paths
from tests.rnn import harness

from . import fitting

SMALL_SIZES = 32, 64, 96, 128
HIDDEN_SIZES = 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096
BATCH_SIZES = 1, 16, 32, 64, 128, 256, 512, 1024
PROJECTIONS = (512, 128), (1024, 256), (2048, 640), (4096, 512)
_CELLS: dict[str, Any] = {"highway": HighwayLSTM, "lstm": LSTM, "gru": GRU}
_PRECISIONS = {"float16": torch.float16, "tf32": torch.float32, "float32": torch.float32}
# The card waits this many cycles while the host queues the first steps of a stepwise pass.
_HEAD_START, _TIMED_STEPS = 2_000_000, 8


class Kind(NamedTuple):
    cell: str
    precision: str
    hidden: int
    proj_size: int = 0

    @property
    def steps(self) -> int:
        """Enough that the start of a launch, which the rates leave out, counts for little."""
        return 256 if self.hidden in SMALL_SIZES else 64


class Sample(NamedTuple):
    layer: tuple[Kind, int, str]  # with the batch and the pass
    plan: Any
    microseconds: float  # for a step


def kinds() -> Iterator[Kind]:
    """Every cell in float16. In float32 they take turns, except in small layers."""
    yield from itertools.starmap(Kind, itertools.product(_CELLS, _PRECISIONS, SMALL_SIZES))
    for hidden, one in zip(HIDDEN_SIZES, itertools.cycle(_CELLS)):
        yield from (Kind(cell, "float16", hidden) for cell in _CELLS)
        yield from (Kind(one, precision, hidden) for precision in ("tf32", "float32"))
    yield from (Kind("lstm", "float16", *sizes) for sizes in PROJECTIONS)


def _layer_of(kind: Kind) -> nn.Module:
    """Only its biases train, since only their gradients depend on the plan."""
    options = {"proj_size": kind.proj_size} if kind.proj_size else {}
    layer = _CELLS[kind.cell](
        8, kind.hidden, device="meta", dtype=_PRECISIONS[kind.precision], **options
    )
    for parameter in layer.to_empty(device="cuda").parameters():
        nn.init.normal_(parameter.requires_grad_(parameter.dim() == 1), std=kind.hidden**-0.5)
    return layer


def _run(work: Any, plan: Any, mark: Tensor) -> None:
    """Runs a pass by this plan, between two of `mark`'s kernels."""
    with _paths.force(plan.path.name, cut=plan.cut):
        if plan.path.name == "stepwise":
            torch.cuda._sleep(_HEAD_START)
        mark.neg_()
        work()
        mark.neg_()


def _recurrence(kernels: list[Any], steps: int, is_stepwise: bool) -> float:
    """A step's microseconds. A stepwise pass has gaps too, and then sums the biases' gradients."""
    own = [kernel for kernel in kernels if "rnn_" in kernel.name()]
    if not is_stepwise:
        return next(k.duration_ns() for k in own if "ward" in k.name()) / 1000 / steps
    ends = [kernel.start_ns() + kernel.duration_ns() for kernel in own if "_step" in kernel.name()]
    each = round(len(ends) / steps)
    # The host may fall behind the card, but not in the first steps.
    step = (ends[(_TIMED_STEPS + 1) * each] - ends[each]) / _TIMED_STEPS
    return (step + own[-1].duration_ns() * ("stage" in own[-1].name()) / steps) / 1000


def samples_of(kind: Kind, batches: tuple[int, ...] = BATCH_SIZES) -> Iterator[Sample]:
    layer, dtype = _layer_of(kind), _PRECISIONS[kind.precision]
    biases = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    mark, tried = torch.zeros(1, dtype=torch.complex64, device="cuda"), []
    plans = partial(
        _paths.plans, kind.hidden, dtype=dtype, cell=kind.cell, proj_size=kind.proj_size
    )
    with (
        harness.tf32(kind.precision == "tf32"),
        _paths.prefer_kernels(),
        profile(activities=[ProfilerActivity.CUDA]) as recording,
    ):
        for batch in batches:
            forward = partial(layer, torch.randn(kind.steps, batch, 8, device="cuda", dtype=dtype))
            output = forward()[0]
            backward = partial(torch.autograd.grad, output, biases, output.detach(), True)
            for pass_, work in zip(_paths.PASSES, (forward, backward), strict=True):
                for plan in plans(batch, pass_=pass_):
                    _run(work, plan, mark)
                    tried.append(((kind, batch, pass_), plan))
        torch.cuda.synchronize()
    events = recording.profiler.kineto_results.events()
    kernels = sorted(
        (e for e in events if e.device_type().name == "CUDA"), key=lambda e: e.start_ns()
    )
    marks = [number for number, kernel in enumerate(kernels) if "neg_kernel" in kernel.name()]
    for (key, plan), first, end in zip(tried, marks[::2], marks[1::2], strict=True):
        yield Sample(
            key,
            plan,
            _recurrence(kernels[first + 1 : end], kind.steps, plan.path.name == "stepwise"),
        )


def _line_of(sample: Sample) -> str:
    names = native._current_device().tier.name, sample.plan.path.name, sample.layer[2]
    tier, path, pass_ = map(str.title, names)
    flags = f"{sample.plan.is_counted}, {sample.plan.is_split}".lower()
    return f"Tier::k{tier}, Path::k{path}, Pass::k{pass_}, {flags}"


def main() -> None:
    samples = [sample for kind in kinds() for sample in samples_of(kind)]
    timed = [fitting.Timed(s.layer, _line_of(s), s.plan.terms, s.microseconds) for s in samples]
    print(fitting.report(timed))


if __name__ == "__main__":
    main()
