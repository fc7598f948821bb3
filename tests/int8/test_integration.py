"""The convolution among PyTorch's machinery."""

import io

import pytest
import torch
from torch import nn

from highway_ext import Int8Conv2d, int8_conv2d, quantized_conv2d
from highway_ext.int8 import _operators

from ..cuda import assert_host_does_not_wait, capture
from .cases import draw
from .reference import assert_same
from .test_prepared import make_layer

ops = torch.ops.highway_ext


class Everything(nn.Module):
    """Each way to convolve, of a float input and of an 8-bit one."""

    def __init__(self):
        super().__init__()
        self.prepared = make_layer()
        conv = nn.Conv2d(8, 8, (3, 2), padding="same")
        self.per_call = Int8Conv2d.from_float(conv)
        self.calibrated = Int8Conv2d.from_float(conv, input_scale=0.02)
        self.register_buffer("zero_point", torch.tensor(5, dtype=torch.uint8))

    def forward(self, x, y):
        weight, bias, scales = self.prepared.weight, self.prepared.bias, self.prepared.weight_scale
        options = {"input_scale": 0.1, "weight_scale": scales, "activation": "relu"}
        return (
            self.per_call(x),
            self.calibrated(x),
            self.prepared(y, y),
            int8_conv2d(y, weight, bias, 2, (0, 1, 2, 3), input_zero_point=self.zero_point),
            quantized_conv2d(y, weight, bias, padding="same", residual=x.detach(), **options),
            quantized_conv2d(y[0], weight, output_scale=0.1, output_zero_point=9, **options),
        )


def make_inputs(device, batch=2, size=6, layout=torch.contiguous_format):
    shape = batch, 8, size, size + 1
    return [draw(t, *shape).to(device, memory_format=layout) for t in (torch.float32, torch.uint8)]


def assert_all_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other)
        assert one.stride() == other.stride()


@pytest.mark.parametrize("view", ["contiguous", "channels last", "unbatched"])
def test_operators_pass_opcheck(device, plain_float32, view):
    layout = torch.contiguous_format if view == "contiguous" else torch.channels_last
    x, y = (t[0] if view == "unbatched" else t for t in make_inputs(device, layout=layout))
    layer = make_layer().to(device)
    weight, bias, scales = layer.weight, layer.bias, layer.weight_scale
    values = [None, scales, *[None] * 6], [0.5] * 4 + [0.0] * 4, [True, True] + [False] * 6
    geometry = [1, 1], None, [2, 1], 1
    arguments = "test", y, weight, bias, x, *geometry, *values, torch.float16, "relu"
    torch.library.opcheck(ops.int8_conv2d, arguments)
    operands = layer._with_operands(_operators.Operands, y, y, None, torch.uint8, True)
    torch.library.opcheck(ops.int8_convolve, tuple(operands))
    arguments = (
        "test",
        weight,
        bias,
        [1, 1],
        [2, 1],
        1,
        torch.uint8,
        None,
        *values,
        torch.half,
        None,
    )
    if view == "contiguous" and device == "cpu":  # A GPU's block may have bytes that nothing sets.
        torch.library.opcheck(ops.int8_prepare, arguments)
    others = (
        _operators.prepare(*arguments),
        None,
        None,
        None,
        [8, 8, 3, 3],
        *geometry,
        x.dtype,
        None,
    )
    arguments = x.requires_grad_(), weight, scales, "test", y, *others
    torch.library.opcheck(ops.int8_straight_through, arguments)


def assert_same_results_and_gradient(version, model, x, y):
    found, expected = version(x.requires_grad_(), y), model(x, y)
    assert_all_same(found, expected)
    gradients = [torch.autograd.grad((r[0] + r[1]).sum(), x) for r in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_into_one_graph(device, plain_float32):
    model, inputs = Everything().to(device), make_inputs(device, layout=torch.channels_last)
    assert_same_results_and_gradient(torch.compile(model, fullgraph=True), model, *inputs)


@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_size():
    model = Everything()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_results_and_gradient(compiled, model, *make_inputs("cpu", 3, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_results_and_gradient(compiled, model, *make_inputs("cpu", 5, 12))


def test_an_exported_program_keeps_the_gradient():
    model, inputs = Everything(), make_inputs("cpu")
    torch.export.save(torch.export.export(model, tuple(inputs)), file := io.BytesIO())
    file.seek(0)
    assert_same_results_and_gradient(torch.export.load(file).module(), model, *inputs)


def test_torch_func_gets_the_gradient():
    layer, (x, _) = Everything().per_call, make_inputs("cpu")
    found = torch.func.grad(lambda x: layer(x).square().sum())(x)
    assert_same(found, *torch.autograd.grad(layer(x.requires_grad_()).square().sum(), x))


def test_it_works_in_deterministic_and_inference_mode(device):
    model, inputs = Everything().to(device), make_inputs(device)
    expected = model(*inputs)
    torch.use_deterministic_algorithms(True)  # It also fills every new tensor.
    try:
        with torch.inference_mode():
            model.load_state_dict(model.state_dict())
            assert_all_same(model(*inputs), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_cuda_graph_sees_new_inputs_and_loaded_weights(gpu):
    model, inputs = Everything().cuda(), make_inputs(gpu)
    graph, outputs = capture(lambda: model(*inputs))
    other, new_inputs = Everything(), make_inputs("cpu")
    model.load_state_dict(other.state_dict())
    for tensor, new in zip(inputs, new_inputs, strict=True):
        tensor.copy_(new)
    graph.replay()
    assert_all_same(outputs, other(*new_inputs))


@pytest.mark.gpu
def test_values_by_channel_on_the_host_neither_wait_nor_break_a_graph():
    x, weight = draw(torch.int8, 2, 8, 6, 6).cuda(), draw(torch.int8, 8, 8, 3, 3).cuda()

    def step(first=0):
        return int8_conv2d(x, weight, weight_zero_point=torch.arange(first, first + 8))

    expected = step()
    assert_host_does_not_wait(step)
    graph, output = capture(step)
    for first in range(1, 9):  # These would reuse the graph's staging memory, were it let go.
        step(first)
    graph.replay()
    assert_same(output, expected)
