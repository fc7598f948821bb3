"""Whole models, quantized and in float16, with random weights. benchmarks.int8 runs these."""

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from highway_ext import quantize_model
from tests.quantize.models import UNet, settled

from . import apart, measure
from .tables import TIMES, Table, comparison


def _timm(name: str) -> nn.Module:
    import timm  # It is slow to import, and only these suites need it.

    return timm.create_model(name)


# How to build each, and its batch and image size.
MODELS: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
    "ResNet-18": (partial(_timm, "resnet18"), 64, 224),
    "ResNet-50": (partial(_timm, "resnet50"), 64, 224),
    "MobileNetV2": (partial(_timm, "mobilenetv2_100"), 64, 224),
    "U-Net": (partial(UNet, width=64, depth=4), 8, 256),
}
BATCHES = 1, 8, 64, 128, 256, 512, 1024


def _cycled(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count) % len(rows)]


def _batch_of(images: Tensor, batch: int) -> Tensor:
    return _cycled(images, batch).contiguous(memory_format=torch.channels_last)


def _folded(model: nn.Module) -> nn.Module:
    """In these models a batch norm is declared right after its convolution."""
    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (name, conv), (next_name, norm) in pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(conv, norm))
                # timm's batch norm may hold the activation too.
                setattr(parent, next_name, getattr(norm, "act", nn.Identity()))
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    return model


def _assert_alike(name: str, found: Tensor, expected: Tensor, least: float) -> None:
    cosine = F.cosine_similarity(found.float().flatten(), expected.float().flatten(), dim=0)
    assert cosine > least, f"{name}'s outputs have a cosine of {cosine:.3f}"


def _in_float16(name: str, device: str) -> tuple[nn.Module, nn.Module, Tensor]:
    """A model, its folded copy, and the images that its statistics are from."""
    torch.manual_seed(0)
    build, _, size = MODELS[name]
    images = torch.randn(8, size, size, 3, device=device).half().permute(0, 3, 1, 2)
    with torch.backends.cudnn.flags(enabled=False):
        model = settled(build().to(device), images.float())
    peer = _folded(model).half().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model.half(), peer, images


class Case:
    """A quantized model and its peer. Both take and give float16."""

    def __init__(self, name: str, device: str) -> None:
        _, self.batch, size = MODELS[name]
        self.title = f"{name}, {self.batch} {TIMES} {size}²"
        model, self.peer, self.images = _in_float16(name, device)
        with torch.backends.cudnn.flags(enabled=False):
            self.model = quantize_model(model, [self.images], max_error=None, progress=False)
            self.output = self.model(self.images)
            # Random weights amplify rounding, so this catches a wrong model and no more.
            _assert_alike(name, self.output, self.peer(self.images), 0.9)

    def ours_ms(self, batch: int) -> float:
        work = partial(self.model, _batch_of(self.images, batch))
        _assert_alike(self.title, work(), _cycled(self.output, batch), 0.99)
        return measure.graph_ms(work)


_case = cache(Case)


@torch.no_grad()
def against_float16(device: str) -> Iterator[Table]:
    times = {}
    for case in (_case(name, device) for name in MODELS):
        ours = case.ours_ms(case.batch)
        with measure.cudnn_at_its_best(tf32=True):
            peer = measure.graph_ms(partial(case.peer, _batch_of(case.images, case.batch)))
        times[case.title] = {"ours": ours, "float16": peer}
    yield Table("int8.models", "Whole models, in CUDA graphs", *comparison("ms", times), ["timm"])


@torch.no_grad()
def _compiled_ms(name: str, device: str) -> float:
    _, peer, images = _in_float16(name, device)
    images = _batch_of(images, MODELS[name][1])
    with measure.cudnn_at_its_best(tf32=True):
        with apart.turn():  # cuDNN times its engines.
            expected = peer(images).cpu()
        work = partial(torch.compile(peer, dynamic=False), images)
        _assert_alike(name, work().cpu(), expected, 0.9)
        with apart.turn():
            return measure.graph_ms(work)


@torch.no_grad()
def against_compiled(device: str) -> Iterator[Table]:
    cases = [_case(name, device) for name in MODELS]
    times = {case.title: {"ours": case.ours_ms(case.batch)} for case in cases}
    peers = apart.each_apart(partial(_compiled_ms, device=device), [*MODELS])
    for row, peer in zip(times.values(), peers, strict=True):
        row["float16, compiled"] = peer
    title = "Whole models, in CUDA graphs, with the peer under torch.compile"
    yield Table("int8.compiled", title, *comparison("ms", times), ["timm"])


@torch.no_grad()
def throughput(device: str) -> Iterator[Table]:
    rates = [1000 * batch / _case("ResNet-50", device).ours_ms(batch) for batch in BATCHES]
    header, row = ["batch", *map(str, BATCHES)], ["images a second", *(f"{r:,.0f}" for r in rates)]
    yield Table("int8.throughput", "ResNet-50, in a CUDA graph", header, [row], ["timm"])
