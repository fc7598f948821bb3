"""The forward pass: its bits, shapes and layouts."""

from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from highway_ext import conv2d

from .cases import DTYPES, LAYOUTS, SEEDS, laid_out, name_of, random_case
from .reference import assert_close_to_float64, assert_same_bits, chain, fma, torch_conv2d

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=name_of)


def dot(inputs, weights, device, dtype=torch.float32, bias=None):
    """One chain, along the channels."""
    input, weight = (torch.tensor(v, dtype=dtype, device=device) for v in (inputs, weights))
    if bias is not None:
        bias = torch.tensor([bias], dtype=dtype, device=device)
    return conv2d(input.view(-1, 1, 1), weight.view(1, -1, 1, 1), bias).item()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_simulation_rounds_once(dtype):
    a, b, c = np.random.default_rng(0).standard_normal((3, 300)).astype(dtype)
    c[:100] = -(a * b)[:100]
    for *operands, result in zip(a, b, c, fma(a, b, c), strict=True):
        x, y, z = (Fraction(float(value)) for value in operands)
        nearby = np.nextafter(result, dtype(-9e9)), result, np.nextafter(result, dtype(9e9))
        below, error, above = (abs(Fraction(float(value)) - (x * y + z)) for value in nearby)
        assert error <= min(below, above)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_convolution_has_the_chains_bits(everywhere, seed):
    case = random_case(seed)
    assert_same_bits(conv2d(*case.tensors(everywhere), **case.options), case.expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_convolution_is_close_to_float64(seed):
    case = random_case(seed)
    assert_close_to_float64(
        conv2d(*case.tensors(), **case.options), *case.tensors(), **case.options
    )


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(100, 300, 50))
def test_the_gpu_has_the_cpus_bits(first):
    for seed in range(first, first + 50):
        case = random_case(seed)
        on_cpu, on_gpu = (conv2d(*case.tensors(d), **case.options) for d in ("cpu", "cuda"))
        assert on_gpu.stride() == on_cpu.stride(), seed
        assert_same_bits(on_gpu, on_cpu)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize(("outputs", "groups"), [(17, 1), (6, 2), (6, 6)])
def test_a_tiny_convolution_on_the_gpu(layout, outputs, groups):
    for dtype in DTYPES:
        input, bias = torch.randn(2, 6, 5, 7, dtype=dtype), torch.randn(outputs, dtype=dtype)
        weight = torch.randn(outputs, 6 // groups, 3, 3, dtype=dtype)
        output = conv2d(laid_out(input.cuda(), layout), weight.cuda(), bias.cuda(), 1, 1, 1, groups)
        assert_same_bits(output, conv2d(input, weight, bias, 1, 1, 1, groups))


@pytest.mark.parametrize(
    ("shape", "filters", "groups", "padding"),
    [
        ((1, 2, 9, 9), (600, 2, 3, 3), 1, 1),
        ((2, 2, 20, 21), (3, 2, 15, 15), 1, 7),
        ((1, 600, 3, 3), (600, 1, 1, 1), 600, 0),
        ((450, 3, 1, 1), (7, 3, 3, 3), 1, 1),
        ((1, 2, 2, 700), (5, 2, 1, 3), 1, 1),
        ((1, 2, 700, 1), (5, 2, 3, 1), 1, 2),
        ((3, 60, 13, 13), (14, 30, 3, 3), 2, 1),
    ],
    ids=["channels", "filter", "groups", "batch", "row", "column", "everything"],
)
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_a_dimension_may_outgrow_a_tile(device, threads, layout, shape, filters, groups, padding):
    input, weight, bias = torch.randn(shape), torch.randn(filters), torch.randn(filters[0])
    expected = chain(input, weight, bias, 1, padding, 1, groups)
    tensors = laid_out(input.to(device), layout), laid_out(weight.to(device), layout)
    for count in 1, 5:
        threads(count)
        assert_same_bits(conv2d(*tensors, bias.to(device), 1, padding, 1, groups), expected)


@every_dtype
def test_an_images_result_does_not_depend_on_its_batch(device, dtype):
    input = torch.randn(37, 17, 9, 9, dtype=dtype, device=device)
    weight = torch.randn(40, 17, 3, 3, dtype=dtype, device=device)
    whole = conv2d(input, weight, padding=1)
    for part in 0, 36, slice(5, 6), slice(3, 20):
        assert_same_bits(conv2d(input[part], weight, padding=1), whole[part])


def test_a_step_rounds_once(everywhere):
    for dtype, small in (torch.float32, 2.0**-13), (torch.float64, 2.0**-28):
        assert dot([-1, 1 + small], [1, 1 - small], everywhere, dtype) == -(small**2)
    # By way of float64, this sum would land on a tie and then be rounded up.
    inputs, weights = [1 + 2.0**-23, 1 + 2.0**-23], [1, 2.0**-24 - 2.0**-47]
    assert dot(inputs, weights, everywhere) == 1 + 2.0**-23
    assert fma(*(np.float32([v]) for v in (inputs[1], weights[1], inputs[0]))) == 1 + 2.0**-23


def test_the_bias_is_added_last(everywhere):
    assert dot([2.0**30, -(2.0**30)], [1, 1], everywhere, bias=1) == 1


@pytest.mark.parametrize("dtype", DTYPES[2:], ids=name_of)
def test_16_bit_types_are_summed_in_float32(everywhere, dtype):
    assert dot([4096, 1, -4096], [1, 1, 1], everywhere, dtype) == 1
    assert dot([32768, 32768], [4, -4], everywhere, dtype) == 0


def test_a_negative_zero_is_kept(everywhere):
    for dtype, tiny in (torch.float32, 1e-30), (torch.float64, 1e-200):
        assert str(dot([tiny] * 3, [-tiny] * 3, everywhere, dtype)) == "-0.0"
        assert str(dot([tiny], [-tiny], everywhere, dtype, bias=0.0)) == "0.0"
        assert str(dot([0.0], [-1], everywhere, dtype)) == "0.0"


def test_subnormal_numbers_are_kept(everywhere):
    input, weight = torch.full((1, 1, 1), 2.0**-140), torch.full((1, 1, 1, 1), 0.5)
    torch.set_flush_denormal(True)
    try:
        output = conv2d(input.to(everywhere), weight.to(everywhere))
    finally:
        torch.set_flush_denormal(False)
    assert output.item() == 2.0**-141


@every_dtype
def test_an_infinite_weight_beside_padding_gives_nan(everywhere, dtype):
    weight = torch.ones(1, 1, 3, 3, dtype=dtype, device=everywhere)
    weight[0, 0, 0, 0] = torch.inf
    expected = torch.full((1, 3, 3), torch.nan, dtype=dtype)
    expected[:, 1:, 1:] = torch.inf
    assert_same_bits(conv2d(weight.new_ones(1, 3, 3), weight, padding=1), expected)


@every_dtype
def test_special_values_reach_only_their_own_outputs(everywhere, dtype):
    input, weight = torch.randn(2, 6, 9, 9, dtype=dtype), torch.randn(10, 3, 3, 3, dtype=dtype)
    input[0, 0, 0, 8], input[0, 5, 4, 0], input[1, 3, 8, 8] = torch.nan, torch.inf, -torch.inf
    weight[7, 2, 2, 2] = torch.nan
    output = conv2d(input.to(everywhere), weight.to(everywhere), padding=1, groups=2)
    assert_same_bits(output, chain(input, weight, padding=1, groups=2))


@pytest.mark.parametrize("filter", [(2, 2), (4, 1), (3, 6)], ids=str)
@pytest.mark.parametrize("dilation", [1, 3])
def test_same_padding_puts_the_odd_pixel_last(device, filter, dilation):
    input, weight = (
        torch.randn(2, 3, 6, 5, device=device),
        torch.randn(4, 3, *filter, device=device),
    )
    options = {"padding": "same", "dilation": dilation}
    assert_close_to_float64(conv2d(input, weight, **options), input, weight, **options)


def test_options_come_in_every_form_that_torch_takes():
    input, weight = torch.randn(1, 2, 7, 7), torch.randn(3, 2, 3, 3)
    expected = chain(input, weight, stride=2)
    for stride in 2, (2,), [2, 2], torch.Size([2, 2]), np.int64(2), (np.int32(2), 2):
        assert_same_bits(conv2d(input, weight, stride=stride, padding="valid"), expected)


def test_expanded_overlapping_and_negative_views_are_read_rightly(device):
    row = torch.randn(64, device=device)
    weight = torch.randn(1, 3, 1, 2, device=device).expand(4, 3, 2, 2)
    bias = torch.randn(8, device=device)[::2]
    for input in row[:5].expand(2, 3, 4, 5), row.as_strided((2, 3, 4, 5), (7, 2, 1, 1)):
        expected = chain(input, weight, bias, padding=1)
        assert_same_bits(conv2d(input, weight, bias, padding=1), expected)
        negated = [torch._neg_view(-tensor) for tensor in (input, weight, bias)]
        assert_same_bits(conv2d(*negated, padding=1), expected)


@pytest.mark.parametrize("batch", [(), (2,)], ids=["unbatched", "batched"])
@pytest.mark.parametrize("weight_layout", LAYOUTS[:2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_is_laid_out_as_torchs_is(device, layout, weight_layout, batch):
    input, weight = torch.randn(*batch, 4, 6, 5), torch.randn(8, 4, 3, 3)
    expected = F.conv2d(laid_out(input, layout), laid_out(weight, weight_layout))
    for where in device, "meta":
        output = conv2d(
            laid_out(input.to(where), layout), laid_out(weight.to(where), weight_layout)
        )
        assert output.stride() == expected.stride()


@pytest.mark.parametrize(
    ("shape", "channels"), [((0, 3, 5, 5), 3), ((0, 3, 0, 5), 3), ((2, 0, 5, 5), 0)], ids=str
)
def test_an_empty_input_gives_torchs_shape_and_zero_gradients(device, shape, channels):
    tensors = [
        torch.randn(size, device=device, requires_grad=True)
        for size in (shape, (4, channels, 3, 3), (4,))
    ]
    output = conv2d(*tensors, padding=2)
    assert output.shape == torch_conv2d(*tensors, padding=2).shape
    for tensor, grad in zip(tensors, torch.autograd.grad(output.sum(), tensors), strict=True):
        assert torch.equal(grad, torch.zeros_like(tensor))


def test_the_forward_pass_allocates_only_its_output():
    input = laid_out(torch.randn(2, 8, 9, 9), "sliced")
    weight = laid_out(torch.randn(8, 8, 2, 2), "transposed")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        conv2d(input, weight, padding="same")
    assert [event.name for event in profile.events()] == ["highway_ext::conv2d", "aten::empty"]
