"""Small configurations of the models that people deploy, from their own packages."""

import io
import os
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch

from highway_ext import load_quantized
from highway_ext.quantize._measuring import tensors_of

from .harness import closed, error, plan_of, quantize_all, run_in_int8, steps


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    settings = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "HF_HUB_OFFLINE": "1"}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": "1", "YOLO_CONFIG_DIR": tmp_path_factory.getbasetemp()}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    # Ultralytics replaces these when it is imported, and MONAI needs one that torch has dropped.
    for owner, name in (torch, "save"), (torch, "load"), (PIL.Image, "open"):
        monkeypatch.setattr(owner, name, getattr(owner, name))
    monkeypatch.setattr(torch.jit, "interface", lambda kind: kind, raising=False)
    with np.printoptions(), mock.patch.dict(os.environ):
        yield
    torch.set_printoptions(profile="default")


def timm(name):
    return pytest.importorskip("timm").create_model(name)


def torchvision(name, **options):
    return pytest.importorskip("torchvision").models.get_model(name, **options)


def detector(name):
    sizes = {"min_size": 64, "max_size": 64, "rpn_post_nms_top_n_test": 10}
    return torchvision(name, num_classes=3, weights_backbone=None, **sizes)


def yolo(name, fuses):
    model = pytest.importorskip("ultralytics.nn.tasks").DetectionModel(
        f"{name}.yaml", verbose=False
    )
    return model.eval().fuse(verbose=False) if fuses else model


def smp(name):
    package = pytest.importorskip("segmentation_models_pytorch")
    return getattr(package, name)("resnet18", encoder_weights=None)


def monai(name, *args, **options):
    return getattr(pytest.importorskip("monai.networks.nets"), name)(2, 3, 2, *args, **options)


def hugging_face(name):
    package = pytest.importorskip("transformers")
    sizes = {"depths": [1, 1], "hidden_sizes": [32, 64], "out_features": ["stage2"]}
    backbone = package.ResNetConfig(**sizes)
    if name == "resnet":
        return package.ResNetForImageClassification(backbone)
    layers = {
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
    }
    config = package.DetrConfig(backbone_config=backbone, d_model=32, num_queries=5, **layers)
    return package.DetrForObjectDetection(config)


MODELS = {
    "tf_efficientnet_b0": lambda: timm("tf_efficientnet_b0"),
    "convnext_atto": lambda: timm("convnext_atto"),
    "ghostnet_050": lambda: timm("ghostnet_050"),
    "test_nfnet": lambda: timm("test_nfnet"),
    "shufflenet": lambda: torchvision("shufflenet_v2_x0_5"),
    "deeplabv3": lambda: torchvision("deeplabv3_mobilenet_v3_large", weights_backbone=None),
    "faster r-cnn": lambda: detector("fasterrcnn_mobilenet_v3_large_320_fpn"),
    "retinanet": lambda: detector("retinanet_resnet50_fpn"),
    "yolov8n": lambda: yolo("yolov8n", False),
    "yolo11n, fused": lambda: yolo("yolo11n", True),
    "smp Unet": lambda: smp("Unet"),
    "smp FPN": lambda: smp("FPN"),
    "smp DeepLabV3Plus": lambda: smp("DeepLabV3Plus"),
    "monai UNet": lambda: monai("UNet", (8, 16, 32), (2, 2), num_res_units=2),
    "monai BasicUNet": lambda: monai("BasicUNet", features=(8, 8, 16, 16, 32, 8)),
    "hf resnet": lambda: hugging_face("resnet"),
    "hf detr": lambda: hugging_face("detr"),
}
DETECTORS = "faster r-cnn", "retinanet"


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_published_model_converts_in_one_call_and_answers_as_it_did(name):
    model, x, other = MODELS[name]().eval(), torch.rand(2, 3, 64, 64), torch.rand(3, 3, 96, 64)
    if name in DETECTORS:
        x, other = (list(x), [{}, {}]), list(other)
    quantized = quantize_all(model, [x])
    *_, convolutions, all_convolutions = plan_of(quantized).summary.multiply_adds
    assert convolutions == all_convolutions and isinstance(quantized, type(model))
    ran, found = run_in_int8(quantized, lambda: quantized(other))
    assert set(ran) == {key for key, step in steps(quantized).items() if "filters" in step.options}
    expected = model(other)
    assert type(found) is type(expected) and len(tensors_of(found)) == len(tensors_of(expected))
    if name not in DETECTORS:  # Random weights amplify errors from layer to layer.
        assert error(tensors_of(found)[0], tensors_of(expected)[0]) < 0.25

    file = io.BytesIO()
    torch.save(quantized.state_dict(), file)
    restored = load_quantized(MODELS[name](), torch.load(io.BytesIO(file.getvalue())))
    assert all(map(torch.equal, tensors_of(restored(other)), tensors_of(found)))


@pytest.mark.parametrize("fuses", [False, True])
def test_only_a_yolos_head_keeps_its_python(fuses):
    model = yolo("yolov8n", fuses).eval()
    quantized = quantize_all(model, [torch.rand(1, 3, 64, 64)])
    assert list(closed(quantized)) == ["model.22"] and quantized.names == model.names


def test_detrs_frozen_batch_norm_is_folded():
    quantized = quantize_all(
        hugging_face("detr").eval(), [{"pixel_values": torch.rand(2, 3, 64, 64)}]
    )
    assert "conv + scaling + add + relu" in quantized.report()
    assert "FrozenBatchNorm" not in quantized.report()
