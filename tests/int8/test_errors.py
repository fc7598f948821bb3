"""Bad input gets an error that names the argument and its value."""

import re
from math import inf, nan

import pytest
import torch

from highway_ext import int8_conv2d, quantized_conv2d
from highway_ext.int8 import _operators
from highway_ext.int8._prepared import PreparedConv2d

from ..cuda import assert_device_refuses


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


def maker(device):
    """Tensors of any shape that take no memory."""
    return lambda *shape, dtype=torch.int8: torch.zeros((), dtype=dtype, device=device).expand(
        shape
    )


def test_bad_tensors_and_geometry(device):
    new = maker(device)
    good = {"input": new(2, 4, 5, 5), "weight": new(6, 4, 3, 3)}
    for kind, message, bad in [
        (TypeError, "input's type is <class 'list'>", {"input": [1]}),
        (
            TypeError,
            "input's dtype is torch.float32, but torch.int8 or",
            {"input": new(4, 5, 5).float()},
        ),
        (TypeError, "weight's dtype is torch.int32", {"weight": good["weight"].int()}),
        (TypeError, "bias's dtype is torch.float32, but torch.int32", {"bias": new(6).float()}),
        (ValueError, "bias has shape [5], but [6] is expected", {"bias": new(5).int()}),
        (ValueError, "input has shape [5, 5], but [batch,", {"input": new(5, 5)}),
        (ValueError, "input has shape [1, 4, 0, 5]", {"input": new(1, 4, 0, 5), "padding": 2}),
        (
            ValueError,
            "input has 3 channels (shape [3, 5, 5]), but the weight expects 4",
            {"input": new(3, 5, 5)},
        ),
        (
            ValueError,
            "input has 4 channels (shape [2, 4, 5, 5]), but the weight expects 8",
            {"groups": 2},
        ),
        (ValueError, "weight has shape [6, 4, 3], but", {"weight": new(6, 4, 3)}),
        (ValueError, "weight has shape [0, 4, 3, 3]", {"weight": new(0, 4, 3, 3)}),
        (ValueError, "groups is 4, but a divisor of the weight's 6", {"groups": 4}),
        (ValueError, "groups is 0", {"groups": 0}),
        (TypeError, "groups is 1.0, but an integer", {"groups": 1.0}),
        (ValueError, "stride is [0, 0], but two values from 1 to 1048576", {"stride": 0}),
        (ValueError, "stride is (1, 1, 1), but an integer or a pair", {"stride": (1, 1, 1)}),
        (TypeError, "stride is 1.5", {"stride": 1.5}),
        (ValueError, "dilation is [1, -1]", {"dilation": (1, -1)}),
        (ValueError, "padding is [-1, -1, -1, -1], but four sides from 0", {"padding": -1}),
        (ValueError, "padding is (1, 2, 3)", {"padding": (1, 2, 3)}),
        (ValueError, "padding is 'full'", {"padding": "full"}),
        (TypeError, "padding is None", {"padding": None}),
        (
            ValueError,
            "stride is [2, 2], but padding='same' expects",
            {"padding": "same", "stride": 2},
        ),
        (
            ValueError,
            "the kernel spans 7 x 7 pixels, but the padded input has only 7 x 5",
            {"dilation": 3, "padding": (1, 0)},
        ),
        (ValueError, "weight is on meta", {"weight": good["weight"].to("meta")}),
    ]:
        with raises(kind, f"int8_conv2d: {message}"):
            int8_conv2d(**good | bad)


def test_sizes_past_the_limits_are_refused_and_not_allocated(device):
    new = maker(device)
    good = {"input": new(1, 1, 5, 5), "weight": new(1, 1, 3, 3)}
    for message, bad in [
        ("at most 1073741824 pixels", {"input": new(2**10, 1, 2**10, 2**10 + 1)}),
        ("at most 1073741824 pixels", {"input": new(2**32, 1, 5, 5)}),
        ("at most 1073741824 pixels", {"input": new(0, 1, 2**32 + 5, 5)}),
        ("at most 1073741824 pixels", {"padding": 2**20}),
        ("elements in a row", {"input": new(1, 16, 3, 2**27), "weight": new(1, 16, 3, 3)}),
        ("padding is [4294967296,", {"padding": 2**32}),
        ("stride is [4294967297,", {"stride": 2**32 + 1}),
        ("an integer of at most 64 bits", {"dilation": 2**64}),
        ("the kernel spans 4294967297 x 1", {"weight": new(1, 1, 4097, 1), "dilation": 2**20}),
        ("each from 1 to 1048576", {"weight": new(2**20 + 1, 1, 1, 1)}),
        ("at most 1048576 input channels", {"weight": new(2**16, 2**10, 1, 1), "groups": 2**16}),
        ("at most 1073741824 elements", {"weight": new(2**20, 2**12, 1, 1)}),
    ]:
        with raises(ValueError, message):
            int8_conv2d(**good | bad)


@pytest.mark.parametrize(
    ("dtype", "zero_points", "most"),
    [
        (torch.int8, (0, 0), 131071),
        (torch.uint8, (128, 127), 131071),
        (torch.uint8, (0, 128), 65793),
        (torch.int8, (0, [0, 127]), 65793),
        (torch.uint8, (255, 0), 33025),
    ],
    ids=str,
)
def test_the_deepest_filter_depends_on_the_zero_points(dtype, zero_points, most):
    options = {"input_zero_point": zero_points[0], "weight_zero_point": zero_points[1]}
    x = torch.zeros(2, most + 1, 1, 1, dtype=dtype)
    int8_conv2d(x[:, 1:], x[:, 1:], **options)
    with pytest.raises(ValueError, match=f"too deep for int32: .* but at most {most} of them"):
        int8_conv2d(x, x, **options)


@pytest.mark.gpu
def test_a_zero_point_on_the_gpu_counts_as_the_worst_one():
    x = maker("cuda")(1, 65794, 1, 1)
    with raises(ValueError, "products of up to 255 x 128"):
        int8_conv2d(x, x, input_zero_point=x[0, 0])


@pytest.mark.parametrize("value", [0, -1, inf, nan, 1e-60, 1e60])
def test_a_scale_must_be_positive_and_finite(device, value):
    x = maker(device)(2, 2, 1, 1)
    good = {f"{name}_scale": 1 for name in ("input", "weight", "output", "residual")}
    for name in good:
        for form in value, torch.tensor(value, dtype=torch.float64):
            with pytest.raises(ValueError, match=f"{name} is .*, but a value that is positive"):
                quantized_conv2d(x, x, residual=x, **good | {name: form})
    with raises(ValueError, "weight_scale[1] is"):
        quantized_conv2d(x, x, input_scale=1, weight_scale=[1, value])


def test_bad_requantization(device):
    new = maker(device)
    good = {"input": new(2, 4, 3, 3, dtype=torch.uint8), "weight": new(6, 4, 3, 3)}
    good |= {"input_scale": 1, "weight_scale": 1, "output_scale": 1}
    added = {"residual": new(2, 6, 1, 1), "residual_scale": 1}
    for kind, message, bad in [
        (
            ValueError,
            "input_zero_point is -1, but a whole number from 0 to 255",
            {"input_zero_point": -1},
        ),
        (ValueError, "input_zero_point is 1.5", {"input_zero_point": 1.5}),
        (ValueError, "input_zero_point is nan", {"input_zero_point": nan}),
        (ValueError, "input_zero_point is 4.29497e+09", {"input_zero_point": torch.tensor(2**32)}),
        (
            TypeError,
            "input_zero_point's dtype is torch.float32",
            {"input_zero_point": torch.tensor(1.0)},
        ),
        (
            ValueError,
            "weight_zero_point[5] is 128, but a whole number from -128",
            {"weight_zero_point": [0] * 5 + [128]},
        ),
        (ValueError, "output_zero_point is 256", {"output_zero_point": 256}),
        (ValueError, "residual_zero_point is 200", {**added, "residual_zero_point": 200}),
        (ValueError, "residual_zero_point is 1, but 0 is expected", {"residual_zero_point": 1}),
        (
            ValueError,
            "output_zero_point is 1, but 0",
            {"output_scale": None, "output_zero_point": 1},
        ),
        (ValueError, "input_scale has shape [4], but one value is", {"input_scale": torch.ones(4)}),
        (
            ValueError,
            "weight_scale has shape [4], but one value, or one for each of 6",
            {"weight_scale": torch.ones(4)},
        ),
        (ValueError, "weight_scale has shape [2, 3]", {"weight_scale": torch.ones(2, 3)}),
        (TypeError, "input_scale's type is <class 'str'>", {"input_scale": "1"}),
        (TypeError, "weight_scale is ['a']", {"weight_scale": ["a"]}),
        (ValueError, "input_scale is None, but a scale is expected", {"input_scale": None}),
        (ValueError, "output_scale is None", {"output_scale": None, "out_dtype": torch.int8}),
        (ValueError, "output_scale is given, but None is expected", {"out_dtype": torch.float16}),
        (TypeError, "out_dtype is torch.float64, but int8,", {"out_dtype": torch.float64}),
        (TypeError, "out_dtype is torch.int32", {"out_dtype": torch.int32}),
        (TypeError, "out_dtype is 'int8', but a torch.dtype", {"out_dtype": "int8"}),
        (ValueError, "activation is 'elu', but None or one of 'relu'", {"activation": "elu"}),
        (TypeError, "activation is ReLU()", {"activation": torch.nn.ReLU()}),
        (ValueError, "residual_scale is None", {**added, "residual_scale": None}),
        (
            ValueError,
            "residual_scale is given, but None is expected without",
            {"residual_scale": 1},
        ),
        (
            ValueError,
            "residual has shape [6, 1, 1], but [2, 6, 1, 1]",
            {**added, "residual": new(6, 1, 1)},
        ),
        (TypeError, "residual's dtype is torch.int32", {"residual": added["residual"].int()}),
    ]:
        with raises(kind, f"quantized_conv2d: {message}"):
            quantized_conv2d(**good | bad)


@pytest.mark.gpu
def test_tensors_must_share_a_device():
    x = torch.zeros(1, 1, 1, 1, dtype=torch.int8)
    good = {"input": x.cuda(), "weight": x.cuda(), "input_scale": 1, "weight_scale": 1}
    for name, value in {"weight": x, "bias": x[0, 0, 0].int(), "residual": x.float()}.items():
        with raises(ValueError, f"{name} is on cpu, but input is on cuda:0"):
            quantized_conv2d(**good | {name: value})
    with raises(ValueError, "input_scale is on cuda:0, but input is on cpu"):
        quantized_conv2d(x, x, input_scale=torch.ones(1).cuda(), weight_scale=1)


def test_convolve_refuses_a_block_that_does_not_fit(device):
    x = maker(device)(4, 4, 3, 3)
    options = {"input_dtype": torch.int8, "out_dtype": torch.float32}
    layer = PreparedConv2d(x, input_scale=1, weight_scale=1, **options)
    operands = layer._with_operands(_operators.Operands, x, None, None, torch.float32, None)
    block = operands.prepared
    twice = block.repeat(2)
    for kind, message, bad in [
        (ValueError, f"has shape [{len(block) - 16}], but [{len(block)}]", block[:-16]),
        (TypeError, "dtype is torch.int8, but torch.uint8", block.view(torch.int8)),
        (ValueError, "starts 8 bytes past a multiple of 16", twice[8 : 8 + len(block)]),
        (ValueError, "has stride 2", twice[::2]),
        (ValueError, "block is on", block.cpu() if block.is_cuda else block.to("meta")),
    ]:
        with raises(kind, message):
            _operators.convolve(*operands._replace(prepared=bad))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "value"),
    [("output_scale", "0.0"), ("weight_zero_point", "[0, 2**32]"), ("output_zero_point", "128")],
)
def test_a_bad_value_on_the_gpu_is_asserted_there(name, value):
    code = f"""
        ones = torch.ones(2, 2, 1, 1, dtype=torch.int8, device="cuda")
        values = dict(input_scale=1, weight_scale=1, output_scale=1)
        quantized_conv2d(ones, ones, **values | dict({name}=torch.tensor({value}, device="cuda")))
    """
    assert_device_refuses(code, f"{name} must")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "int64", "uint64"])
def test_a_zero_point_may_have_any_integer_dtype(device, dtype):
    values = [0, 7, 127] if dtype.startswith("u") else [-128, 7, 127]
    spaced = torch.tensor(values).repeat_interleave(2).to(getattr(torch, dtype)).to(device)
    zeros = maker(device)(3, 1, 1, 1)
    found = int8_conv2d(zeros[:1], zeros, input_zero_point=spaced[2], weight_zero_point=spaced[::2])
    assert found.flatten().tolist() == [7 * value for value in values]
