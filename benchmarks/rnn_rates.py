"""Fits this card's lines of csrc/rnn/cuda/rates.cpp: `python -m benchmarks.rnn_rates`.

It times every plan of many layers, which takes some seconds.
"""

import collections
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from highway_ext import HighwayLSTM, native
from highway_ext.rnn import _paths
from tests.rnn import harness

from . import fitting

HIDDEN_SIZES = 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048
BATCH_SIZES = 1, 16, 32, 64, 128, 256, 512, 1024
STEPS = 64


class Sample(NamedTuple):
    layer: tuple[int, int, str]  # the hidden size, the batch and the pass
    plan: Any
    microseconds: float  # for a step


def _run(lstm: HighwayLSTM, input: Tensor, pass_: str, plan: Any, mark: Tensor) -> None:
    """Runs the pass by this plan, between two of `mark`'s kernels."""
    forced = partial(_paths.force, plan.path.name, cut=plan.cut)
    if pass_ == "forward":
        work = partial(lstm, input)
    else:
        output, _ = lstm(input)
        work = partial(torch.autograd.grad, output, input, output.detach())
    with forced():
        mark.neg_()
        work()
        mark.neg_()


def _recurrence(kernels: list[Any]) -> float:
    """A step's microseconds: in the kernels that run at every step, or else in the longest one."""
    times = collections.defaultdict(list)
    for kernel in kernels:
        times[kernel.name()].append(kernel.duration_ns() / 1000 / STEPS)
    stepwise = sum(sum(each) for each in times.values() if len(each) > STEPS // 2)
    return stepwise or max(max(each) for name, each in times.items() if "rnn_" in name)


def samples_of(hidden: int, batches: tuple[int, ...], paths: tuple[str, ...]) -> Iterator[Sample]:
    lstm = harness.make_lstm(8, hidden, device="cuda", dtype=torch.float16).requires_grad_(False)
    mark, tried = torch.zeros(1, dtype=torch.complex64, device="cuda"), []
    with profile(activities=[ProfilerActivity.CUDA]) as recording:
        for batch, pass_, path in itertools.product(batches, _paths.PASSES, paths):
            input = torch.randn(STEPS, batch, 8, device="cuda").half().requires_grad_()
            for plan in _paths.plans(hidden, batch, torch.float16, pass_=pass_, path=path):
                _run(lstm, input, pass_, plan, mark)
                tried.append(((hidden, batch, pass_), plan))
        torch.cuda.synchronize()
    events = recording.profiler.kineto_results.events()
    kernels = sorted(
        (e for e in events if e.device_type().name == "CUDA"), key=lambda e: e.start_ns()
    )
    marks = [number for number, kernel in enumerate(kernels) if "neg_kernel" in kernel.name()]
    for (layer, plan), first, end in zip(tried, marks[::2], marks[1::2], strict=True):
        yield Sample(layer, plan, _recurrence(kernels[first + 1 : end]))


def _line_of(sample: Sample) -> str:
    names = native._current_device().tier.name, sample.plan.path.name, sample.layer[2]
    tier, path, pass_ = map(str.title, names)
    return f"Tier::k{tier}, Path::k{path}, Pass::k{pass_}, {str(sample.plan.is_counted).lower()}"


def main() -> None:
    paths = tuple(path for path in _paths.PATHS if path != "direct")
    samples = [each for hidden in HIDDEN_SIZES for each in samples_of(hidden, BATCH_SIZES, paths)]
    timed = [fitting.Timed(s.layer, _line_of(s), s.plan.terms, s.microseconds) for s in samples]
    print(fitting.report(timed))


if __name__ == "__main__":
    main()
