"""Every GPU kernel runs the one chain, so that the choice among them changes no bit."""

import pytest
import torch

from highway_ext import conv2d
from highway_ext.conv import _paths

from ..cuda import require_memory
from .cases import DTYPES, SEEDS, laid_out, name_of, random_case
from .reference import assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.fixture(params=_paths.KERNELS)
def kernel(request):
    with _paths.force(request.param):
        yield request.param


def assert_gpu_equals_cpu(input, weight, bias=None, **options):
    found = conv2d(input.cuda(), weight.cuda(), None if bias is None else bias.cuda(), **options)
    assert_same_bits(found, conv2d(input, weight, bias, **options))


def test_each_kernel_runs_the_documented_chain(kernel):
    for case in map(random_case, SEEDS):
        assert_same_bits(conv2d(*case.tensors("cuda"), **case.options), case.expected)
        assert _paths.last_taken() == kernel or case.input.dtype == torch.float64


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_whole_stages_and_a_short_last_one(kernel, dtype, layout):
    for inputs, filter, outputs, width in (
        (1, 3, 5, 9),
        (16, 1, 132, 8),
        (32, 1, 8, 9),
        (19, 3, 70, 8),
    ):
        input = laid_out(torch.randn(3, inputs, 7, width, dtype=dtype), layout)
        weight = torch.randn(outputs, inputs, filter, filter, dtype=dtype)
        assert_gpu_equals_cpu(input, weight, torch.randn(outputs, dtype=dtype), padding=filter // 2)


def test_a_sum_of_minus_zero_and_subnormal_sums_are_kept(kernel):
    for value in 1e-30, 1e-21:
        input, weight = torch.full((1, 3, 5, 5), value), torch.full((9, 3, 3, 3), -value)
        assert conv2d(input, weight).signbit().all()
        assert_gpu_equals_cpu(input, weight)


@pytest.mark.parametrize(
    ("shape", "filter", "groups", "taken"),
    [
        ((1, 64, 14, 14), (64, 64, 3, 3), 1, "64x64"),
        ((48, 16, 56, 56), (64, 16, 3, 3), 1, "128x64"),
        ((48, 16, 56, 56), (256, 16, 1, 1), 1, "64x128"),
        ((8, 48, 56, 56), (48, 1, 3, 3), 48, "direct"),
        ((2, 2, 40, 40), (16, 2, 15, 16), 1, "64x64"),
        ((2, 2, 40, 40), (16, 2, 16, 16), 1, "direct"),
    ],
)
def test_the_rule_picks_a_kernel_that_suits_the_layer(shape, filter, groups, taken):
    assert_gpu_equals_cpu(torch.randn(shape), torch.randn(filter), padding=1, groups=groups)
    assert _paths.last_taken() == taken


def test_no_im2col_buffer_is_made():
    input, weight = torch.randn(8, 64, 56, 56, device="cuda"), torch.randn(64, 64, 3, 3).cuda()
    for layout, copied in ("contiguous", 0), ("channels_last", input.nbytes):
        input = laid_out(input, layout)
        torch.cuda.reset_peak_memory_stats()
        output = conv2d(input, weight, padding=1)
        working = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        assert working < copied + 2 * weight.nbytes + (1 << 20)
        del output


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_tensors_may_have_more_than_2_to_the_32_elements(groups, layout):
    require_memory(30e9)
    image = torch.randn(1, 16, 512, 512, dtype=torch.float16, device="cuda")
    weight = torch.randn(16, 16 // groups, 3, 3, dtype=torch.float16, device="cuda")
    alone = conv2d(image, weight, padding=1, groups=groups)
    batch = laid_out(image.expand(1030, -1, -1, -1), layout)
    output = conv2d(batch, weight, padding=1, groups=groups)
    assert output.numel() > 2**32
    assert all(torch.equal(output[i], alone[0]) for i in (0, 511, 512, 1023, 1024, 1029))


@pytest.mark.parametrize("strides", [(0, 2**30, 8, 1), (0, 8, 2**30, 1)])
def test_pixels_too_far_apart_for_a_tile_go_to_the_direct_kernel(strides):
    require_memory(6e9)
    input = torch.empty(2**30 + 64, device="cuda").as_strided((1, 2, 2, 8), strides)
    input.copy_(torch.randn(1, 2, 2, 8))
    weight = torch.randn(16, 2, 2, 3)
    assert_same_bits(conv2d(input, weight.cuda()), conv2d(input.cpu(), weight))
    assert _paths.last_taken() == "direct"
