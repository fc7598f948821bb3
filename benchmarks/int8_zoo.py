"""The models that the int8 benchmarks quantize, and their float peers."""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from highway_ext import quantize_model
from highway_ext.quantize._measuring import tensors_of
from tests.quantize.models import settled


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    size: int = 224
    channels: int = 3
    is_pretrained: bool = False


# Each package is imported when it is needed, since all are slow to import.


def _timm(name: str, **options: Any) -> Any:
    import timm

    return timm.create_model(name, **options)


def _torchvision(name: str, **options: Any) -> Any:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _yolo(name: str) -> Any:
    from ultralytics.nn.tasks import DetectionModel

    return DetectionModel(f"{name}.yaml", verbose=False)


class _DenseBlock(nn.Module):
    """ESRGAN's: each convolution reads the input and all the results before its own."""

    def __init__(self, width: int = 64, growth: int = 32) -> None:
        super().__init__()
        self.grow = nn.ModuleList(
            nn.Conv2d(width + i * growth, growth, 3, padding=1) for i in range(4)
        )
        self.merge = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for conv in self.grow:
            joined = torch.cat(features, 1) if features[1:] else x
            features.append(F.leaky_relu(conv(joined), 0.2, inplace=True))
        result: Tensor = self.merge(torch.cat(features, 1)) * 0.2 + x
        return result


def _from(source: Callable[..., nn.Module], *names: str) -> dict[str, Model]:
    return {name: Model(partial(source, name)) for name in names}


# These have random weights.
MODELS = {
    **_from(_torchvision, "efficientnet_v2_s", "mobilenet_v3_large", "densenet121"),
    **_from(_torchvision, "shufflenet_v2_x1_0", "resnet50", "regnet_x_800mf", "vgg16"),
    **_from(_torchvision, "resnext50_32x4d"),
    "deeplabv3_resnet50": Model(
        partial(_torchvision, "deeplabv3_resnet50", weights_backbone=None), 256
    ),
    **_from(
        _timm, "tf_efficientnet_b0", "efficientnet_b0", "vit_small_patch16_224", "convnext_tiny"
    ),
    **_from(_timm, "ghostnet_100", "resnetv2_50", "seresnet50", "regnety_016"),
    **_from(_timm, "mobilenetv4_conv_small", "mobilenetv2_100"),
    "cspdarknet53": Model(partial(_timm, "cspdarknet53"), 256),
    "inception_v3": Model(partial(_timm, "inception_v3"), 299),
    "yolov8s": Model(partial(_yolo, "yolov8s"), 640),
    "esrgan_blocks": Model(lambda: nn.Sequential(*(_DenseBlock() for _ in range(6))), 128, 64),
}
PRETRAINED = {
    name: Model(partial(_timm, name, pretrained=True), is_pretrained=True)
    for name in (
        *("resnet18.a1_in1k", "resnet50.a1_in1k", "mobilenetv2_100.ra_in1k"),
        *("convnext_atto.d2_in1k", "mobilenetv3_large_100.ra_in1k", "efficientnet_b0.ra_in1k"),
    )
}


def first_output(output: Any) -> Tensor:
    return tensors_of(output)[0]


def folded(model: nn.Module, images: Tensor) -> nn.Module:
    """Returns a copy without the batch norms that follow convolutions."""
    model = copy.deepcopy(model)
    names = {module: name for name, module in model.named_modules()}
    written: list[tuple[Tensor, nn.Conv2d]] = []
    pairs: dict[Any, nn.Conv2d] = {}

    def note(module: nn.Module, args: Any, output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            written.append((output, module))
        elif isinstance(module, nn.BatchNorm2d):
            pairs.update((module, conv) for x, conv in written if x is args[0])

    hooks = [module.register_forward_hook(note) for module in names]
    expected = first_output(model(images))
    for hook in hooks:
        hook.remove()
    for norm, conv in pairs.items():
        model.set_submodule(names[conv], fuse_conv_bn_eval(conv, norm))
        # timm's batch norm may hold the activation too.
        model.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    assert torch.dist(first_output(model(images)), expected) < 0.01 * expected.norm()
    return model


def _by_default(model: nn.Module, size: int, device: str) -> tuple[nn.Module, Tensor]:
    """Quantizes as examples/quantize_resnet.py does. Returns some of its crops too."""
    example = import_module("examples.classifiers")
    batches = [*example.crops(example.CALIBRATION_PHOTOGRAPHS, 80, size)]
    return quantize_model(model, batches, progress=False), batches[0][:4].to(device)


@torch.no_grad()
def pair_of(entry: Model, device: str, dtype: torch.dtype) -> tuple[nn.Module, nn.Module, Tensor]:
    """Returns the quantized model, its folded channels-last peer, and four images, all in dtype."""
    torch.manual_seed(0)
    model = entry.build().to(device).eval()
    with torch.backends.cudnn.flags(enabled=False):
        if entry.is_pretrained:
            quantized, images = _by_default(model, entry.size, device)
            quantized = quantized.to(dtype)
        else:
            images = torch.randn(4, entry.channels, entry.size, entry.size, device=device)
            cast = copy.deepcopy(settled(model, images)).to(dtype)
            quantized = quantize_model(cast, [images.to(dtype)], max_error=None, progress=False)
        peer = folded(model, images[:1]).to(dtype)
    return quantized, peer.to(memory_format=torch.channels_last), images.to(dtype)  # type: ignore[call-overload]
