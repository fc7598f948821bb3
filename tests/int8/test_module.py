"""Int8Conv2d."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from highway_ext import Int8Conv2d

from .reference import FLOATS, assert_same
from .test_errors import raises

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

OPTIONS = [
    {"kernel_size": 3},
    {"kernel_size": (3, 2), "stride": (2, 3), "padding": (1, 3), "bias": False},
    {"kernel_size": 3, "dilation": 2, "groups": 4, "padding": "valid"},
    {"kernel_size": (4, 2), "dilation": (1, 3), "padding": "same"},
    {"kernel_size": (2, 3), "padding": "same", "padding_mode": "reflect"},
    {"kernel_size": 3, "padding": (2, 1), "stride": 2, "padding_mode": "replicate"},
    {"kernel_size": 3, "padding": 1, "groups": 2, "padding_mode": "circular"},
]


def lossless(options):
    """A layer and an input that 8 bits hold exactly, with sums that float32 does."""
    conv = nn.Conv2d(4, 8, **options).requires_grad_(False)
    conv.weight.random_(-127, 128)[:, 0, 0, 0] = 127
    conv.weight.mul_(2.0 ** torch.arange(-8, 0)[:, None, None, None])
    if conv.bias is not None:
        conv.bias.random_(-99, 99)
    x = torch.randint(-127, 128, (2, 4, 9, 10)) / 4
    x[0, 0, 0, 0] = -127 / 4
    return conv, x


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_it_equals_a_float_layer_that_loses_nothing_to_rounding(everywhere, options):
    conv, x = lossless(options)
    for calibration in {}, {"calibration_data": x}, {"input_scale": 0.25}:
        layer = Int8Conv2d.from_float(conv, **calibration).to(everywhere)
        assert_same(layer(x.to(everywhere)), conv(x))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_the_gradient_is_the_float_layers(device, plain_float32, options):
    conv, x = lossless(options)
    layer = Int8Conv2d.from_float(conv, input_scale=0.01).to(device)  # It clips most of x.
    grad = torch.randint_like(conv(x), -1, 2)
    (expected,) = torch.autograd.grad(conv(x.requires_grad_()), x, grad)
    (found,) = torch.autograd.grad(layer(x.to(device)), x, grad.to(device))
    assert_same(found, expected)


def test_a_strided_layer_of_very_many_outputs_has_a_gradient():
    """oneDNN's own kernel can crash on it."""
    conv = nn.Conv2d(16, 2**16 + 1, 3, stride=2, padding=1)
    nn.init.constant_(conv.weight, 127)
    x = torch.ones(3, 16, 11, 11, requires_grad=True)
    grad = torch.zeros(3, 6, 6, conv.out_channels).movedim(-1, 1)
    grad[:, ::1024] = 1
    (found,) = torch.autograd.grad(Int8Conv2d.from_float(conv)(x), x, grad)
    (expected,) = torch.autograd.grad(conv.double()(x.double()), x, grad.double())
    assert_same(found, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_it_keeps_the_inputs_dtype_and_layout(device, dtype, layout):
    for options in OPTIONS[0], OPTIONS[-1]:
        conv, x = lossless(options)
        y = x.to(device, dtype, memory_format=layout).requires_grad_()
        found = Int8Conv2d.from_float(conv).to(device, dtype)(y)
        assert_same(found, conv(x).to(dtype))
        assert found.is_contiguous(memory_format=layout)
        assert torch.autograd.grad(found.sum(), y)[0].isfinite().all()


@pytest.mark.parametrize("calibrated", [False, True])
def test_it_is_close_to_the_float_layer_and_the_same_on_any_device(everywhere, calibrated):
    conv, x = nn.Conv2d(32, 24, 3, bias=False), torch.randn(2, 32, 9, 9) * 1000
    data = x if calibrated else None
    on_cpu = Int8Conv2d.from_float(conv, data)(x)
    assert (on_cpu - conv(x)).norm() < 0.015 * conv(x).norm()
    assert_same(Int8Conv2d.from_float(conv.to(everywhere), data)(x.to(everywhere)), on_cpu)


def test_the_batch_may_be_absent_or_empty(device):
    conv, x = lossless(OPTIONS[-1])
    layer = Int8Conv2d.from_float(conv).to(device)
    assert_same(layer(x[0].to(device)), conv(x[0]))
    assert_same(layer(x[:0].to(device)), conv(x[:0]))


def test_data_that_is_never_negative_gets_all_of_uint8():
    conv, batches = nn.Conv2d(1, 1, 1), [torch.full((1, 1, 1, 1), value) for value in (0.0, 510.0)]
    for data in batches, ((batch, "label") for batch in batches), torch.cat(batches):
        layer = Int8Conv2d.from_float(conv, data)
        assert layer.input_dtype == torch.uint8 and layer.input_scale == 2
    layer = Int8Conv2d.from_float(conv, [*batches, torch.tensor([[[-635.0]]])])
    assert layer.input_dtype == torch.int8 and layer.input_scale == 5


def test_uint8_may_be_asked_for_and_clips_what_is_negative(device):
    conv, x = lossless(OPTIONS[0])
    x[0, 0, 0, 1] = 255 / 4
    for options in {}, {"input_scale": 0.25}:
        layer = Int8Conv2d.from_float(conv, input_dtype=torch.uint8, **options).to(device)
        assert_same(layer(x.to(device)), conv(x.relu()))


def test_zeros_give_usable_scales(device):
    conv, zeros = nn.Conv2d(2, 3, 1).requires_grad_(False), torch.zeros(1, 2, 4, 4)
    conv.weight[1] = 0
    for data in None, zeros:
        layer = Int8Conv2d.from_float(conv, data).to(device)
        assert_same(layer(zeros.to(device)), conv(zeros))
        torch.testing.assert_close(
            layer(zeros.to(device) + 1).cpu(), conv(zeros + 1), rtol=0, atol=0.01
        )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_scale_found_per_call_does_not_hide_an_overflow(device, value):
    conv, x = lossless(OPTIONS[0])
    x[1, 1, 1, 1] = value
    assert not Int8Conv2d.from_float(conv).to(device)(x.to(device)).isfinite().any()


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_state_dict_says_how_the_input_is_scaled(device, calibrated):
    conv, x = nn.Conv2d(4, 8, 3), torch.rand(2, 4, 6, 6)
    source = Int8Conv2d.from_float(conv, x / 2 if calibrated else None)
    other = Int8Conv2d.from_float(conv, None if calibrated else x / 2).to(device)
    for layer in other, Int8Conv2d(4, 8, 3, device=device):
        layer.load_state_dict(source.state_dict())
        for twin in layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
            assert_same(twin(x.to(device)), source(x))


def test_it_can_be_built_on_the_meta_device_and_then_loaded():
    source, x = Int8Conv2d.from_float(nn.Conv2d(4, 8, 3)), torch.rand(2, 4, 6, 6)
    with torch.device("meta"):
        layer = Int8Conv2d(4, 8, 3)
    layer.load_state_dict(source.state_dict(), assign=True)
    assert_same(layer(x), source(x))


def test_the_default_dtype_does_not_round_a_scale():
    torch.set_default_dtype(torch.float16)
    try:
        layer = Int8Conv2d.from_float(nn.Conv2d(4, 8, 3), input_scale=0.0123)
    finally:
        torch.set_default_dtype(torch.float32)
    assert layer.input_scale == torch.tensor(0.0123)


def test_what_version_1_stored_still_gives_its_results(device):
    stored = torch.load(Path(__file__).with_name("int8_conv2d_v1.pt"))
    assert len(stored["layers"]) == 3
    for state, expected in stored["layers"]:
        layer = Int8Conv2d(3, 4, 3, padding=1, device=device)
        layer.load_state_dict(state)
        assert_same(layer(stored["x"].to(device)), expected)


def test_damaged_state_is_refused():
    layer = Int8Conv2d(3, 4, 3)
    for message, name, value in [
        ("format version 2", "format", torch.tensor([2, 0, 0])),
        ("format[1] is 7", "format", torch.tensor([1, 7])),
        ("input_zero_point is 1", "input_zero_point", torch.tensor(1, dtype=torch.int8)),
        ("input_scale is 2.0, but 1", "input_scale", torch.tensor(2.0)),
    ]:
        with raises(ValueError, message):
            layer.load_state_dict(layer.state_dict() | {name: value})
    with raises(ValueError, "the state dict has bias"):
        layer.load_state_dict(nn.Conv2d(3, 4, 3).state_dict())


def test_bad_arguments_are_refused():
    class Doubled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    conv, broken, x = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3), torch.rand(1, 3, 5, 5)
    broken.weight.data[0, 0, 0, 0] = torch.inf
    for kind, message, bad in [
        (TypeError, "but nn.Conv2d is expected", {"conv": nn.ConvTranspose2d(3, 4, 3)}),
        (TypeError, "one that keeps nn.Conv2d's forward", {"conv": Doubled(3, 4, 3)}),
        (ValueError, "conv has no weights yet", {"conv": nn.LazyConv2d(4, 3)}),
        (ValueError, "a value of conv.weight is inf", {"conv": broken}),
        (ValueError, "the filter is too deep", {"conv": nn.Conv2d(2**17, 1, 1)}),
        (ValueError, "calibration_data is empty", {"calibration_data": []}),
        (ValueError, "a value of calibration_data is nan", {"calibration_data": x * torch.nan}),
        (TypeError, "calibration_data's dtype is torch.uint8", {"calibration_data": x.byte()}),
        (TypeError, "calibration_data's type is <class 'float'>", {"calibration_data": 0.1}),
        (ValueError, "input_scale is 0, but", {"input_scale": 0}),
        (ValueError, "input_scale's shape is [3]", {"input_scale": torch.ones(3)}),
        (ValueError, "input_scale is 1, but None", {"input_scale": 1, "calibration_data": x}),
        (TypeError, "input_dtype is torch.int16", {"input_dtype": torch.int16}),
    ]:
        with raises(kind, message):
            Int8Conv2d.from_float(**{"conv": conv} | bad)
    for kind, message, bad in [
        (TypeError, "input's dtype is torch.float64", x.double()),
        (ValueError, "input's shape is [5, 5]", x[0, 0]),
        (ValueError, "input has 2 channels", x[:, :2]),
        (ValueError, "the kernel spans 3 x 3", x[..., :2]),
        (ValueError, "input is on meta, but the layer is on cpu", x.to("meta")),
    ]:
        with raises(kind, f"Int8Conv2d: {message}"):
            Int8Conv2d.from_float(conv)(bad)
