"""The 8-bit gate, batch norm, shuffle, padding and bilinear upsampling. Every match is exact."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from highway_ext.int8 import _layers
from highway_ext.int8._layers import Encoding

from ..int8 import cases, curves
from ..int8.reference import BYTES, FLOATS
from .test_layers import CHANNELS, SHAPES, assert_same, draw, encoding, layouts, ratio, stored

pytestmark = pytest.mark.sanitize
REAL = Encoding(1.0, 0, torch.float32)


def centred(x, source):
    return x.float() - source.zero_point


def curved(values, activation, output, slope=0.0):
    values = curves.fma(
        curves.curve(activation, values, slope), ratio(REAL, output), output.zero_point
    )
    return stored(values, output._replace(zero_point=0))


@pytest.mark.parametrize("channels", CHANNELS)
def test_an_activation_stands_alone(device, channels):
    source, output = encoding(torch.int8, 0.05), encoding(torch.uint8, 0.03)
    x = draw(torch.int8, 2, channels, 5, 7)
    for name in curves.NAMES:
        found = _layers.requantize([x.to(device)], [source], output, name, negative_slope=0.3)
        assert_same(found, curved(centred(x, source) * ratio(source, REAL), name, output, 0.3))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("channels", CHANNELS)
def test_a_gate_multiplies_each_images_channels_before_the_sum(device, channels, dtype):
    source, other, output = (
        encoding(torch.uint8),
        encoding(torch.int8, 0.1),
        encoding(torch.int8, 0.3),
    )
    x, residual = (draw(each.dtype, 3, channels, 5, 7) for each in (source, other))
    for gate in torch.rand(3, channels, 1, 1).to(dtype), torch.rand(1, channels, 1, 1).to(dtype):
        values = centred(x, source) * (ratio(source, output) * gate.float())
        values = (values + centred(residual, other) * ratio(other, output)).clamp(min=0)
        for views in zip(layouts(x, device), layouts(residual, device), strict=True):
            found = _layers.requantize(views, [source, other], output, "relu", gate=gate.to(device))
            assert_same(found, stored(values, output))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "widths", [(32,), (3, 16, 5), (8, 4, 22), (4,) * 70], ids=lambda w: str(w[:3])
)
def test_a_batch_norm_reads_each_joined_input_in_its_own_encoding(device, widths, dtype):
    sources = [encoding(BYTES[i % 2], 0.01 * (i + 1)) for i in range(len(widths))]
    inputs = [
        draw(source.dtype, 2, width, 3, 11) for source, width in zip(sources, widths, strict=True)
    ]
    mean, variance, weight, bias = (torch.rand(4, sum(widths), 1, 1) + 0.1).to(dtype).float()
    gain, output = weight / (variance + 1e-3).sqrt(), encoding(torch.uint8, 0.02)
    steps = torch.cat(
        [torch.full((w, 1, 1), s.scale) for s, w in zip(sources, widths, strict=True)]
    )
    joined = torch.cat(list(map(centred, inputs, sources)), 1)
    values = curves.fma(joined, steps * gain, curves.fma(-mean, gain, bias))
    norm = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
    norm = {name: x.flatten().to(device, dtype) for name, x in norm.items()}
    tensors = [cases.padded(x.to(device)) for x in inputs]
    assert_same(
        _layers.cat(tensors, sources, output, "silu", **norm, eps=1e-3),
        curved(values, "silu", output),
    )


@pytest.mark.parametrize(("widths", "groups"), [((58, 58), 2), ((24,), 3), ((16, 16), 32)])
def test_a_shuffle_equals_pytorchs(device, widths, groups):
    same = encoding(torch.int8)
    inputs = [draw(torch.int8, 2, width, 3, 5) for width in widths]
    found = _layers.cat([x.to(device) for x in inputs], [same] * len(widths), same, groups=groups)
    assert_same(found, F.channel_shuffle(torch.cat(inputs, 1), groups))


@pytest.mark.parametrize("channels", CHANNELS)
def test_rearranging_pads_crops_and_interleaves(device, channels):
    for phases, (top, left, bottom, right) in itertools.product(
        [(1, 1), (2, 3)], [(0, 1, 2, 3), (-1, 2, 0, -2)]
    ):
        x = draw(torch.int8, 2, channels * phases[0] * phases[1], 4, 5)
        blocks = x.unflatten(1, (*phases, channels)).permute(0, 3, 4, 1, 5, 2)
        expected = F.pad(blocks.flatten(4).flatten(2, 3), (left, right, top, bottom), value=-7)
        for view in layouts(x, device):
            assert_same(_layers.rearrange(view, phases, (top, left, bottom, right), -7), expected)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("channels", CHANNELS)
def test_bilinear_upsampling_rounds_pytorchs_values(device, channels, align_corners):
    sizes = [((10, 14), (2.0, 2.0)), ((7, 18), (1.5, 2.6)), ((13, 3), None), ((1, 7), None)]
    for dtype, (size, factors) in itertools.product(BYTES, sizes):
        x = draw(dtype, 2, channels, 5, 7)
        how = {"scale_factor": factors} if factors else {"size": size}
        exact = F.interpolate(x.double(), **how, mode="bilinear", align_corners=align_corners)
        on_cpu = _layers.upsample_bilinear2d(x, size, factors, align_corners)
        assert (on_cpu - exact).abs().max() < 0.501
        for view in layouts(x, device):
            assert_same(_layers.upsample_bilinear2d(view, size, factors, align_corners), on_cpu)


@pytest.mark.parametrize("shape", [(3, 48, 7, 7), (2, 22, 14, 15), (2, 16, 97, 101)], ids=str)
def test_a_large_image_is_averaged_exactly(device, shape):
    for source, output in (
        (encoding(torch.int8), REAL),
        (encoding(torch.uint8), encoding(torch.int8, 0.02)),
    ):
        x = draw(source.dtype, *shape)
        sums = (x.long() - source.zero_point).sum((2, 3), keepdim=True)
        expected = stored(sums * (ratio(source, output) / (shape[2] * shape[3])), output)
        for view in layouts(x, device):
            assert_same(_layers.adaptive_avg_pool2d(view, source, output, (1, 1)), expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [*SHAPES, (3, 20, 3, 3)], ids=str)
def test_quantizing_finds_the_images_that_hold_nan(device, shape, dtype):
    for image, place in (0, -1), (shape[0] - 1, 0):
        x = torch.randn(shape).to(dtype)
        x[:, 0, 0, 1] = torch.inf
        x[image, place, place, place] = torch.nan
        for view in layouts(x, device):
            quantized, found = _layers.quantize_finding_nan(view, 0.1, 0, torch.int8)
            assert torch.equal(quantized, _layers.quantize(view, 0.1, 0, torch.int8))
            assert found.tolist() == [i == image for i in range(shape[0])]
        restored = _layers.with_nan(torch.ones(shape, dtype=dtype, device=device), found).flatten(1)
        assert torch.equal(restored.isnan().all(1), found) and (restored[~found] == 1).all()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("channels", [8, 24, 96, 520, 1536])
def test_a_layer_norm_rounds_pytorchs_values(device, channels, dtype):
    x, output = (3 + 2 * torch.randn(3, channels, 3, 5)).to(dtype), encoding(torch.int8, 0.03)
    for weights in torch.randn(2, channels).to(dtype).unbind(), (None, None):
        doubles = [each if each is None else each.double() for each in weights]
        exact = F.layer_norm(x.double().movedim(1, -1), [channels], *doubles, 1e-3).movedim(-1, 1)
        on_cpu = _layers.layer_norm(x, *weights, 1e-3, output)
        assert (
            on_cpu - (exact / output.scale + output.zero_point).clamp(-128, 127)
        ).abs().max() < 0.501
        moved = [each if each is None else each.to(device) for each in weights]
        for view in layouts(x, device):
            assert_same(_layers.layer_norm(view, *moved, 1e-3, output), on_cpu)
