"""Whole models, quantized and in float. benchmarks.int8 runs these."""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import geometric_mean

import torch
import torch.nn.functional as F
from torch import Tensor

from highway_ext import native

from . import apart, measure, tiers
from .int8_zoo import MODELS, PRETRAINED, first_output, pair_of
from .tables import MEAN, WORST, Table, comparison, figure, ratio

BATCH = 32
COMPILED = f"graph, batch {BATCH}, peer compiled"
BATCHES = 1, 8, 64, 128, 256, 512, 1024
TIER_BATCHES = 64, 1
CPU_MODELS: tuple[str, ...] = "resnet50", "mobilenetv2_100", "mobilenet_v3_large", "efficientnet_b0"
CPU_MODELS += "densenet121", "shufflenet_v2_x1_0", "convnext_tiny", "vit_small_patch16_224"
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
    """A quantized model, which is given plain images, and its peer, given channels-last ones."""

    def __init__(self, name: str, device: str, dtype: torch.dtype = torch.float16) -> None:
        self.name = name
        self.model, self.peer, self.images = pair_of((MODELS | PRETRAINED)[name], device, dtype)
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
def _times_of(name: str, device: str) -> Times:
    case, times = Case(name, device), {}
    with measure.cudnn_at_its_best(tf32=True):
        case.theirs(2)()  # This loads cuDNN's engines. They are timed for each batch in its turn.
        torch.cuda.empty_cache()
        with apart.turn():
            for batch in BATCH, 1:
                works = case.ours(batch), case.theirs(batch)
                ours, peer = map(measure.graph_ms, works)
                times[f"graph, batch {batch}"] = ours, peer
                ours, peer = measure.eager_ms(*works)
                times[f"eager, batch {batch}"] = ours, peer
            torch.cuda.empty_cache()
        expected = first_output(case.theirs(BATCH)())
        case.peer = torch.compile(case.peer, dynamic=False)  # type: ignore[assignment]
        _assert_alike(name, case.theirs(BATCH)(), expected, 0.9)
        torch.cuda.empty_cache()
        with apart.turn():
            ours, peer = map(measure.graph_ms, (case.ours(BATCH), case.theirs(BATCH)))
            times[COMPILED] = ours, peer
            torch.cuda.empty_cache()
    return times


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
    names = [*MODELS, *PRETRAINED]
    times = dict(
        zip(names, apart.each_apart(partial(_times_of, device=device), names), strict=True)
    )
    yield _table("int8.models", "Whole models", {name: times[name] for name in MODELS})
    title = "Pretrained models, at the default settings"
    yield _table("int8.models-pretrained", title, {name: times[name] for name in PRETRAINED})


@torch.no_grad()
def throughput(device: str) -> Iterator[Table]:
    case = Case("resnet50", device)
    rates = [1000 * batch / measure.graph_ms(case.ours(batch)) for batch in BATCHES]
    header, row = ["batch", *map(str, BATCHES)], ["images a second", *(f"{r:,.0f}" for r in rates)]
    yield Table("int8.throughput", "ResNet-50, in a CUDA graph", header, [row], ["torchvision"])


@torch.no_grad()
def _resnet_ms(device: str) -> dict[str, float]:
    case, times = Case("resnet50", device), {}
    with apart.turn():
        for batch, benchmark in itertools.product(TIER_BATCHES, (False, True)):
            with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark):
                name = f"batch {batch}" + ", tiles timed" * benchmark
                times[name] = measure.graph_ms(case.ours(batch))
    return times


def on_each_tier(device: str) -> Iterator[Table]:
    """A ratio is a tier's time over that of the tier above it."""
    times, rows = tiers.on_each(partial(_resnet_ms, device)), []
    for name in times["hopper"]:
        own = [each[name] for each in times.values()]
        lower = (f"{figure(b)} ({ratio(b / a)})" for a, b in itertools.pairwise(own))
        rows.append([name, figure(own[0]), *lower])
    title = "ResNet-50, in a CUDA graph, with each tier forced"
    yield Table("int8.tiers", title, ["ms", *times], rows, ["torchvision"])


@torch.no_grad()
def on_cpu() -> Table:
    times = {}
    for name in CPU_MODELS:
        case = Case(name, "cpu", torch.float32)
        row = {
            "float32": measure.cpu_ms(case.theirs(1), 15),
            "ours": measure.cpu_ms(case.ours(1), 15),
        }
        native._force_instruction_set("avx2")
        try:
            narrow = Case(name, "cpu", torch.float32)  # Its weights are packed for those loops.
            times[name] = row | {"ours, without AVX-512": measure.cpu_ms(narrow.ours(1), 15)}
        finally:
            native._force_instruction_set(None)
    rows = comparison("ms", times, inverse=True)
    return Table("int8.cpu-models", "Whole models on a CPU, one image", *rows, _PACKAGES[:2])
