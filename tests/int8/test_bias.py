"""A bias never wraps, however near it is to the ends of int32."""

import pytest
import torch

from highway_ext import int8_conv2d, quantized_conv2d
from highway_ext.quantize._weights import rounded

from ..cuda import assert_device_refuses
from . import reference
from .cases import KINDS, describe, random_case, to
from .reference import assert_same
from .test_errors import raises
from .test_gpu import layer

MOST = 2**31 - 1


def with_extreme_biases(case):
    """Some channels keep an ordinary bias. The scales bring all the outputs into a byte's range."""
    outputs = len(case["weight"])
    bias = torch.tensor([MOST, -MOST - 1, 77, MOST - 999, 5 - MOST]).repeat(outputs)[:outputs].int()
    scale = 100 * case.get("output_scale", 1) / case["input_scale"] / MOST
    return case | {"bias": bias, "weight_scale": scale}


@pytest.mark.parametrize("kind", KINDS)
def test_a_sum_is_scaled_whole_even_past_int32(everywhere, kind):
    for seed in range(8):
        case = with_extreme_biases(random_case(kind, seed)[1][0])
        expected = reference.quantized_conv2d(**case)
        assert_same(quantized_conv2d(**to(everywhere, case)), expected, describe(case))


@pytest.mark.sanitize
@pytest.mark.parametrize("shape", [(2, 64, 9, 128, 3), (2, 4, 9, 64, 3), (2, 32, 9, 32, 3, 1, 32)])
def test_the_packed_way_steps_aside_for_such_a_bias(gpu, shape):
    for options in {}, {"residual": torch.int8}:
        case = with_extreme_biases(layer(*shape, dtype=torch.int8, **options))
        for changed in case, case | {"input_zero_point": 7}:
            assert_same(quantized_conv2d(**to(gpu, changed)), reference.quantized_conv2d(**changed))


@pytest.mark.parametrize("kind", KINDS)
def test_an_int32_sum_may_reach_either_end(everywhere, kind):
    for seed in range(4):
        case = random_case(kind, seed)[0][0] | {"bias": None}
        sums = reference.int8_conv2d(**case).long().transpose(0, 1).flatten(1)
        for bias in MOST - sums.amax(1).clamp(min=0), -MOST - 1 - sums.amin(1).clamp(max=0):
            case["bias"] = bias.int()
            assert_same(int8_conv2d(**to(everywhere, case)), reference.int8_conv2d(**case))


@pytest.mark.parametrize(
    ("bias", "zero_point", "total"), [(MOST, 0, MOST + 1), (-MOST, 3, -MOST - 2)]
)
def test_an_int32_sum_that_does_not_fit_is_refused(threads, bias, zero_point, total):
    threads(2)
    ones = torch.ones(20, 1, 99, 99, dtype=torch.int8)
    biases = torch.tensor([0] * 19 + [bias], dtype=torch.int32)
    with raises(ValueError, f"int8_conv2d: bias[19] is {bias} and makes a sum of {total}, but"):
        int8_conv2d(ones, ones[..., :1, :1], biases, input_zero_point=zero_point)


@pytest.mark.gpu
def test_the_gpu_asserts_that_an_int32_sum_fits():
    code = """
        ones = torch.ones(32, 32, 3, 3, dtype=torch.int8, device="cuda")
        int8_conv2d(ones, ones, torch.full((32,), 2**31 - 288, dtype=torch.int32, device="cuda"))
    """
    assert_device_refuses(code, "bias must leave every sum within int32")


@pytest.mark.parametrize(("bias", "mean"), [(1e9, 0), (-1e9, 0), (1, 1e12)])
def test_a_float_bias_is_rounded_without_wrapping(bias, mean):
    """The second weight is rounded by nearly a half, and the bias takes that back."""
    weight = torch.tensor([1, 0.49 / 127], dtype=torch.float64).view(1, 2, 1, 1)
    means = torch.full((2,), mean, dtype=torch.float64)
    _, whole, scale = rounded(weight, torch.tensor([bias], dtype=torch.float64), 1e-3, means)
    assert (whole * scale.double() * 1e-3).item() == pytest.approx(bias, rel=2e-3)
