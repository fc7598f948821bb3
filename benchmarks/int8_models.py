"""Whole models, quantized and in float16. benchmarks.int8 runs these."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from torch import Tensor

from highway_ext import quantize_model

from . import apart, measure
from .int8_zoo import MODELS, PRETRAINED, Model, first_output, in_float16
from .tables import MEAN, WORST, Table, figure, ratio

BATCH = 32
BATCHES = 1, 8, 64, 128, 256, 512, 1024
_PACKAGES = "timm", "torchvision", "ultralytics"

# By column, our milliseconds and the peer's.
Times = dict[str, tuple[float, float]]


def _cycled(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count) % len(rows)]


def _assert_alike(name: str, found: object, expected: object, least: float) -> None:
    ours, theirs = (first_output(x).float().flatten() for x in (found, expected))
    cosine = F.cosine_similarity(ours, theirs, dim=0)
    assert cosine > least, f"{name}'s outputs have a cosine of {cosine:.3f}"


class Case:
    """A quantized model, which is given plain images, and its peer, which has them channels-last."""

    def __init__(self, name: str, device: str) -> None:
        self.name = name
        model, self.peer, self.images = in_float16((MODELS | PRETRAINED)[name], device)
        with torch.backends.cudnn.flags(enabled=False):
            self.model = quantize_model(model, [self.images], max_error=None, progress=False)
            self.output = first_output(self.model(self.images))
        # Random weights amplify rounding, so this catches a wrong model and no more.
        _assert_alike(name, self.output, self.theirs(len(self.images))(), 0.8)

    def ours(self, batch: int) -> measure.Work:
        work = partial(self.model, _cycled(self.images, batch))
        for _ in range(2):  # The first call of a shape takes another path than the later ones.
            _assert_alike(self.name, work(), _cycled(self.output, batch), 0.99)
        return work

    def theirs(self, batch: int) -> measure.Work:
        images = _cycled(self.images, batch).contiguous(memory_format=torch.channels_last)
        return partial(self.peer, images)


@torch.no_grad()
def _against_float16(name: str, device: str) -> Times:
    case, times = Case(name, device), {}
    with apart.turn(), measure.cudnn_at_its_best(tf32=True):
        for batch in BATCH, 1:
            works = case.ours(batch), case.theirs(batch)
            ours, peer = map(measure.graph_ms, works)
            times[f"graph, batch {batch}"] = ours, peer
            ours, peer = measure.eager_ms(*works)
            times[f"eager, batch {batch}"] = ours, peer
        torch.cuda.empty_cache()
    return times


@torch.no_grad()
def _against_compiled(name: str, device: str) -> Times:
    case = Case(name, device)
    with measure.cudnn_at_its_best(tf32=True):
        with apart.turn():  # cuDNN times its engines.
            expected = first_output(case.theirs(BATCH)()).clone()
            torch.cuda.empty_cache()
        case.peer = torch.compile(case.peer, dynamic=False)  # type: ignore[assignment]
        _assert_alike(name, case.theirs(BATCH)(), expected, 0.9)
        torch.cuda.empty_cache()
        with apart.turn():
            ours, peer = map(measure.graph_ms, (case.ours(BATCH), case.theirs(BATCH)))
            torch.cuda.empty_cache()
    return {f"graph, batch {BATCH}": (ours, peer)}


def _measured(
    function: Callable[..., Times], models: Mapping[str, Model], device: str
) -> dict[str, Times]:
    times = apart.each_apart(partial(function, device=device), [*models])
    return dict(zip(models, times, strict=True))


def _table(name: str, title: str, times: Mapping[str, Times]) -> Table:
    """A cell has our milliseconds, and the peer's time over ours. The worst model comes first."""
    columns = [*next(iter(times.values()))]
    ratios = {model: [row[c][1] / row[c][0] for c in columns] for model, row in times.items()}
    rows = [
        [model, *(f"{figure(ours)} ({ratio(peer / ours)})" for ours, peer in times[model].values())]
        for model in sorted(times, key=ratios.__getitem__)
    ]
    for label, summary in (MEAN, geometric_mean), (WORST, min):
        rows.append(
            [label, *(f"**{ratio(summary(each))}**" for each in zip(*ratios.values(), strict=True))]
        )
    return Table(name, title, ["ms", *columns], rows, _PACKAGES)


def against_float16(device: str) -> Iterator[Table]:
    times = _measured(_against_float16, MODELS | PRETRAINED, device)
    yield _table("int8.models", "Whole models", {name: times[name] for name in MODELS})
    title = "The architectures whose accuracy is reported"
    yield _table("int8.models-accurate", title, {name: times[name] for name in PRETRAINED})


def against_compiled(device: str) -> Iterator[Table]:
    times = _measured(_against_compiled, MODELS, device)
    yield _table("int8.compiled", "Whole models, with the peer under torch.compile", times)


@torch.no_grad()
def throughput(device: str) -> Iterator[Table]:
    case = Case("resnet50", device)
    rates = [1000 * batch / measure.graph_ms(case.ours(batch)) for batch in BATCHES]
    header, row = ["batch", *map(str, BATCHES)], ["images a second", *(f"{r:,.0f}" for r in rates)]
    yield Table("int8.throughput", "ResNet-50, in a CUDA graph", header, [row], ["torchvision"])
