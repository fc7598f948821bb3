"""Faults in the int8 layers, against integer arithmetic in plain PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from highway_ext import Int8Conv2d, instrument, quantize_model
from highway_ext.faults import Fault, inject
from highway_ext.faults.targets import _int8
from highway_ext.int8._prepared import PreparedConv2d
from tests.conv.reference import assert_same_bits
from tests.cuda import assert_host_does_not_wait
from tests.int8 import reference
from tests.int8.cases import draw

from .reference import draw_fault, on_image, stored

SITES = "weight", "input", "output", "accumulator"
BYTE_OUTPUT = {"out_dtype": torch.uint8, "output_scale": 0.9, "output_zero_point": 120}
# The weight's shape, the geometry, the input's dtype and zero point, and what follows the sum.
LAYERS = {
    "dense": ((24, 16, 3, 3), {"padding": 1}, (torch.int8, 0), BYTE_OUTPUT),
    "stem": (
        (16, 3, 3, 3),
        {"stride": 2, "padding": (0, 1, 2, 1)},
        (torch.uint8, 100),
        {"out_dtype": torch.int8, "output_scale": 0.3, "activation": "relu"},
    ),
    "grouped": (
        (6, 4, 2, 3),
        {"groups": 2, "dilation": (2, 1)},
        (torch.uint8, 131),
        BYTE_OUTPUT
        | {"residual_dtype": torch.int8, "residual_scale": 0.2, "residual_zero_point": 3},
    ),
    "depthwise": (
        (16, 1, 3, 3),
        {"groups": 16, "padding": 1},
        (torch.int8, -5),
        {"out_dtype": torch.float16, "residual_dtype": torch.float32},
    ),
    "curved": (
        (6, 4, 3, 3),
        {"padding": 1},
        (torch.uint8, 9),
        BYTE_OUTPUT
        | {
            "activation": "silu",
            "residual_dtype": torch.int8,
            "residual_scale": 0.2,
            "residual_last": True,
        },
    ),
    "pointwise": ((5, 32, 1, 1), {}, (torch.int8, 0), {"out_dtype": torch.float32}),
}


def simulate(input, weight, bias, faults, geometry, scales, residual=None, pad=lambda x: x):
    results = []
    for image in range(len(input)):
        x = pad(stored(input[image], on_image(faults, "input", image)))
        w = stored(weight, on_image(faults, "weight", image))
        sums = reference.int8_conv2d(x[None], w, bias, **geometry)[0]
        sums = stored(sums, on_image(faults, "accumulator", image))
        added = {} if residual is None else {"residual": residual[image]}
        # A depthwise filter of ones hands the sums on as they are.
        ones = torch.ones(len(w), 1, 1, 1)
        output = reference.quantized_conv2d(sums[None], ones, groups=len(w), **scales, **added)[0]
        results.append(stored(output, on_image(faults, "output", image)))
    return torch.stack(results)


class Case:
    def __init__(self, name, device):
        shape, geometry, (dtype, zero_point), rest = LAYERS[name]
        self.weight, self.bias = draw(torch.int8, *shape), torch.randint(-999, 999, shape[:1]).int()
        self.geometry = geometry | {"input_zero_point": zero_point}
        scales = {"input_scale": 0.1, "weight_scale": torch.rand(shape[0]) / 100 + 0.005} | rest
        self.layer = PreparedConv2d(
            self.weight, self.bias, input_dtype=dtype, **self.geometry, **scales
        ).to(device)
        self.scales = {key: value for key, value in scales.items() if key != "residual_dtype"}
        self.input = draw(dtype, 3, shape[1] * geometry.get("groups", 1), 6, 5)
        sums = reference.int8_conv2d(self.input, self.weight, **self.geometry)
        self.residual = (
            draw(rest["residual_dtype"], *sums.shape) if "residual_dtype" in rest else None
        )
        self.given = [t.to(device) for t in (self.input, self.residual) if t is not None]
        self.spaces = {
            "weight": (shape, torch.int8),
            "input": (self.input.shape[1:], dtype),
            "output": (sums.shape[1:], rest["out_dtype"]),
            "accumulator": (sums.shape[1:], torch.int32),
        }

    def draw(self, sites, images=(None, 0, 1, 2)):
        rng = random.Random(0)
        return [draw_fault(rng, site, *self.spaces[site], images) for site in sites]

    def expected(self, faults):
        tensors = self.input, self.weight, self.bias
        return simulate(*tensors, faults, self.geometry, self.scales, self.residual)

    def check(self, faults):
        before = [buffer.clone() for buffer in self.layer.buffers()]
        with inject(self.layer, faults):
            found = self.layer(*self.given)
        clean = self.layer(*self.given)
        assert_same_bits(found, self.expected(faults))
        assert_same_bits(clean, self.expected([]))
        assert not torch.equal(found, clean) and found.stride() == clean.stride()
        assert all(map(torch.equal, self.layer.buffers(), before))
        assert torch.equal(self.given[0].cpu(), self.input)


@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("name", LAYERS)
def test_each_site_equals_the_simulation(device, name, site):
    case = Case(name, device)
    case.check(case.draw([site] * 16))


@pytest.mark.parametrize("name", LAYERS)
def test_many_mixed_faults_equal_the_simulation(device, name):
    case = Case(name, device)
    case.check(case.draw(SITES * 4 + ("accumulator", "weight") * 60))


@pytest.mark.gpu
@pytest.mark.sanitize
def test_redone_planes_and_values_stay_inside_their_tensors():
    case = Case("grouped", "cuda")
    case.check(case.draw(SITES * 4))


@pytest.mark.gpu
def test_the_gpu_gives_the_cpus_bits_with_more_sums_than_one_part_holds():
    case = Case("stem", "cpu")
    faults = case.draw(["accumulator"] * 25_000, images=[None]) + case.draw(["weight"] * 50)
    with inject(case.layer, faults):
        expected = case.layer(case.input)
        assert_same_bits(case.layer.cuda()(case.input.cuda()), expected)


def test_faults_that_are_redone_in_several_parts_equal_the_simulation(device, monkeypatch):
    monkeypatch.setattr(_int8, "_MAX_CHANNELS", 9)
    case = Case("grouped", device)
    case.check(case.draw(("accumulator", "weight") * 20))


@pytest.mark.parametrize("site", SITES)
def test_faults_on_one_value_apply_in_order(device, site):
    case = Case("pointwise", device)
    effects = [
        {"value": 5, "image": 2},
        {"bits": (3, 6)},
        {"bits": (6, 5), "kind": "stuck_at_0", "image": 1},
        {"bits": 5, "kind": "stuck_at_1"},
        {"bits": (5, 7), "image": 0},
    ]
    index = case.draw([site])[0].index
    case.check([Fault("", site, index, **effect) for effect in effects])


def test_an_image_without_a_batch_takes_the_same_faults(device):
    case = Case("grouped", device)
    faults = case.draw(SITES * 4, images=(None, 0))
    with inject(case.layer, faults):
        found = case.layer(*(tensor[0] for tensor in case.given))
    assert_same_bits(found, case.expected(faults)[0])


@pytest.mark.parametrize(
    ("site", "bit", "expected"),
    [("weight", 7, -127), ("input", 7, -127), ("output", 7, -127), ("accumulator", 31, -128)],
)
def test_bits_are_twos_complement(device, site, bit, expected):
    one = torch.ones(1, 1, 1, 1, dtype=torch.int8, device=device)
    scales = {"input_scale": 1, "weight_scale": 1, "output_scale": 1}
    layer = PreparedConv2d(one, input_dtype=torch.int8, out_dtype=torch.int8, **scales)
    with inject(layer, Fault("", site, 0, bits=bit)):
        assert layer(one).item() == expected


@pytest.mark.parametrize("calibrated", [True, False])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "circular"])
def test_int8conv2d_takes_faults_in_its_quantized_input_before_the_padding(
    device, mode, calibrated
):
    conv = nn.Conv2d(4, 6, 3, padding=(2, 1), padding_mode=mode, device=device)
    codes = draw(torch.int8, 2, 4, 5, 5).clamp(min=-127)
    codes[0, 0, 0, 0] = 127
    layer = Int8Conv2d.from_float(conv, input_scale=1 if calibrated else None)
    spaces = {
        "weight": (conv.weight.shape, torch.int8),
        "input": ((4, 5, 5), torch.int8),
        "output": ((6, 7, 5), torch.float32),
        "accumulator": ((6, 7, 5), torch.int32),
    }
    rng = random.Random(0)
    faults = [draw_fault(rng, site, *spaces[site], [None, 0, 1]) for site in SITES * 8]
    input = codes.float().to(device).requires_grad_()
    with inject(layer, faults):
        found = layer(input)

    def pad(x):
        return F.pad(x.float(), (1, 1, 2, 2), mode.replace("zeros", "constant"))

    scales = {name: getattr(layer, name).cpu() for name in ("weight_scale", "float_bias")}
    scales |= {"input_scale": 1, "out_dtype": torch.float32}
    assert_same_bits(found, simulate(codes, layer.weight, None, faults, {}, scales, pad=pad))
    assert torch.autograd.grad(found.sum(), input)[0].abs().min() > 0


@pytest.fixture
def quantized(device):
    features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(8, 5))
    return quantize_model(model, [torch.randn(16, 3, 8, 8)]).to(device)


@pytest.mark.filterwarnings("error")
def test_a_quantized_models_weight_fault_equals_a_stored_one(quantized, images):
    faults = Fault("0", "weight", (2, 1, 0, 2), value=-128), Fault("5", "weight", (4, 2), value=127)
    clean = quantized(images)
    with inject(quantized, faults):
        found = quantized(images)
    assert torch.equal(quantized(images), clean) and not torch.equal(found, clean)
    changed, state = instrument(quantized), quantized.state_dict()
    state["0.weight"][2, 1, 0, 2], state["5.weight"][4, 2] = -128, 127
    changed.load_state_dict(state)
    assert torch.equal(changed(images), found)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (Fault("0", "bias", 0, bits=0), ValueError, "the layer has only"),
        (Fault("0", "input_operand", (0, 0, 0), bits=0, step=0), ValueError, "the layer has only"),
        (Fault("0", "accumulator", (0, 0, 0), bits=0, step=1), ValueError, "only the finished sum"),
        (Fault("0", "accumulator", (0, 0, 0), bits=32), ValueError, "int32 has bits 0 to 31"),
        (Fault("0", "output", (0, 0, 0), bits=8), ValueError, "uint8 has bits 0 to 7"),
        (Fault("0", "output", (0, 0, 0), value=-1), ValueError, "whole numbers from 0 to 255"),
        (Fault("0", "weight", (0, 0, 0, 0), value=0.5), ValueError, "from -128 to 127"),
        (Fault("0", "weight", (0, 0), bits=0), IndexError, r"shape \[8, 3, 3, 3\]"),
        (Fault("0", "output", 0, bits=0), IndexError, r"shape \[8, 6, 6\]"),
    ],
    ids=str,
)
def test_a_fault_that_an_int8_layer_cannot_take_is_refused(
    quantized, images, fault, error, message
):
    with pytest.raises(error, match=message), inject(quantized, fault):
        quantized(images)


@pytest.mark.gpu
def test_the_host_does_not_wait():
    case = Case("grouped", "cuda")
    with inject(case.layer, case.draw(SITES * 4)):
        assert_host_does_not_wait(lambda: case.layer(*case.given))
