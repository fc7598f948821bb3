"""A quantized model out of Python: torch.export and ONNX."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from .harness import Net, conv, error, quantize_all
from .models import Modern, ResNet, UNet, conv_block, settled


def mobile():
    """Has gains, a zero point, uneven padding, a float residual and a transposed convolution."""

    def forward(m, x):
        x = m.stem(x)
        x = x + m.project(m.depthwise(F.pad(x, (1, 1, 1, 1))))
        return m.up(F.avg_pool2d(m.even(x), 2))

    stem = conv_block(3, 8, activation=nn.SiLU)
    stem[0].weight.data[0] *= 20
    stem[1] = nn.Identity()
    layers = {"depthwise": nn.Sequential(conv(groups=8, padding=0), nn.ReLU6())}
    layers |= {"project": conv(kernel_size=1), "even": conv(kernel_size=2, padding="same")}
    return Net(forward, stem=stem, **layers, up=nn.ConvTranspose2d(8, 4, 3, 2, 1, 1))


MODELS = {
    "resnet": ResNet,
    "unet": lambda: UNet(width=8, depth=1),
    "mobile": mobile,
    "modern": Modern,
}
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def pair_of(name):
    x = torch.randn(4, 3, 32, 32)
    model = settled(MODELS[name](), x)
    return model, quantize_all(model, [x]), x


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("fresh_compiler")
def test_export_takes_the_float_models_dynamic_shapes(device, name, strict):
    model, quantized, x = pair_of(name)
    shapes = {"x": {0: Dim("batch"), 2: 8 * Dim("rows", min=3, max=64), 3: Dim.AUTO}}
    other = torch.randn(3, 3, 48, 40)
    torch.export.export(model, (x,), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(
        torch.export.export(quantized, (x,), dynamic_shapes=shapes, strict=strict), file
    )
    # It was exported on the CPU, whatever `device` is.
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert any("int8_convolve" in str(node.target) for node in program.graph.nodes)
    found = program.module().to(device)(other.to(device))
    assert error(found.cpu(), quantized(other)) < (
        0.01 if name in ("mobile", "modern") and device == "cuda" else 1e-9
    )


@pytest.mark.parametrize("name", MODELS)
def test_an_exported_program_holds_nothing_that_belongs_to_one_device(name):
    _, quantized, x = pair_of(name)
    program = torch.export.export(quantized, (x,))
    assert not program.constants and "cpu" not in program.graph_module.code


@pytest.mark.parametrize(("dynamo", "fuses"), [(True, False), (True, True), (False, True)])
@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_runs_a_standard_qdq_model_to_within_rounding(tmp_path, name, dynamo, fuses):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model, quantized, x = pair_of(name)
    path, other = tmp_path / "int8.onnx", torch.randn(3, 3, 32, 32)
    options = (
        {"dynamic_shapes": ({0: "batch"},)} if dynamo else {"dynamic_axes": {"x": {0: "batch"}}}
    )
    options |= {"optimize": not fuses} if dynamo else {}
    torch.onnx.export(quantized, (x,), path, input_names=["x"], dynamo=dynamo, **options)
    onnx.checker.check_model(path, full_check=True)
    graph = onnx.load(path).graph
    producers = {output: node.op_type for node in graph.node for output in node.output}
    assert {node.domain for node in graph.node} == {""}
    operands = [name for node in graph.node if node.op_type == "Conv" for name in node.input]
    assert {producers[name] for name in operands} == {"DequantizeLinear"}
    settings = runtime.SessionOptions()
    if fuses:  # Its 8-bit kernels would otherwise saturate on a processor that lacks VNNI.
        settings.add_session_config_entry("session.x64quantprecision", "1")
    else:
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (found,) = runtime.InferenceSession(path, settings).run(None, {"x": other.numpy()})
    ours = quantized(other)
    assert error(torch.from_numpy(found), ours) < error(ours, model(other)) / 3
