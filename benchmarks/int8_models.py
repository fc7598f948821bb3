"""Whole models, quantized and in float16, with random weights. benchmarks.int8 runs these."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from highway_ext import quantize_model
from tests.quantize.models import UNet, settled

from .measure import graph_ms, print_comparison, print_table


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


def _images(batch: int, size: int) -> Tensor:
    return torch.randn(batch, size, size, 3, device="cuda").half().permute(0, 3, 1, 2)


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


def _both(name: str) -> tuple[nn.Module, nn.Module]:
    """The quantized model and its peer. Both take and give float16."""
    build, _, size = MODELS[name]
    images = _images(8, size)
    with torch.backends.cudnn.flags(enabled=False):
        model = settled(build().cuda(), images.float())
        peer = _folded(model).half().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        ours = quantize_model(model.half(), [images])
        # Random weights amplify rounding, so this catches a wrong model and no more.
        found, expected = (m(images).float().flatten() for m in (ours, peer))
        cosine = F.cosine_similarity(found, expected, dim=0)
    assert cosine > 0.9, f"{name}'s outputs have a cosine of {cosine:.3f}"
    return ours, peer


@torch.no_grad()
def against_float16(compiled: bool) -> None:
    torch.backends.cudnn.benchmark = True
    times = {}
    for name, (_, batch, size) in MODELS.items():
        ours, peer = _both(name)
        images = _images(batch, size)
        rival = torch.compile(peer, dynamic=False) if compiled else peer
        times[f"{name}, {batch} x {size}²"] = {
            "ours": graph_ms(partial(ours, images)),
            "float16, compiled" if compiled else "float16": graph_ms(partial(rival, images)),
        }
    print_comparison("Whole models, in a CUDA graph", "ms", times)


@torch.no_grad()
def throughput() -> None:
    ours, _ = _both("ResNet-50")
    batches = 1, 8, 64, 128, 256, 512, 1024
    rates = [1000 * batch / graph_ms(partial(ours, _images(batch, 224))) for batch in batches]
    row = ["images a second", *(f"{rate:,.0f}" for rate in rates)]
    print_table("ResNet-50, in a CUDA graph", ["batch", *map(str, batches)], [row])
