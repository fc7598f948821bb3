"""int8_conv2d and quantized_conv2d: what is easy to get wrong, and every form of argument."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from highway_ext import int8_conv2d, quantized_conv2d

from ..contract.arguments import misaligned_channels_last as misaligned
from . import reference
from .cases import draw, to
from .reference import BYTES, FLOATS, assert_same

ONES = {"input_scale": 1, "weight_scale": 1}


def row(values, dtype, device):
    return torch.tensor([[[values]]], dtype=dtype, device=device)


def assert_matches(device, function, **arguments):
    expected = getattr(reference, function.__name__)(**arguments)
    assert_same(function(**to(device, arguments)), expected)


def test_ties_round_to_even_before_the_zero_point_is_added(everywhere):
    x, one = row([1, 3, 5, 7], torch.int8, everywhere), row([1], torch.int8, everywhere)
    found = quantized_conv2d(x, one, **ONES, output_scale=2, output_zero_point=1)
    assert found.flatten().tolist() == [1, 3, 3, 5]


@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (64, 1), (64, 64)])
def test_padding_holds_the_zero_point(everywhere, channels, groups):
    x = torch.full((2, channels, 9, 9), 128, dtype=torch.uint8, device=everywhere)
    weight = draw(torch.int8, 64, channels // groups, 3, 3).to(everywhere)
    assert not int8_conv2d(x, weight, padding=2, groups=groups, input_zero_point=128).any()


def test_each_channel_uses_its_own_weight_zero_point(everywhere):
    x = row([1, 2], torch.uint8, everywhere)
    weight = torch.full((3, 1, 1, 2), 10, dtype=torch.uint8, device=everywhere)
    found = int8_conv2d(x, weight, weight_zero_point=[0, 10, 255])
    assert found.flatten().tolist() == [30, 0, -735]


@pytest.mark.parametrize(("channels", "groups"), [(4, 1), (512, 1), (32, 32)])
def test_the_largest_products_do_not_saturate(everywhere, channels, groups):
    x = torch.full((1, channels, 5, 5), 255, dtype=torch.uint8, device=everywhere)
    weight = torch.full((32, channels // groups, 3, 3), -128, dtype=torch.int8, device=everywhere)
    found = int8_conv2d(x, weight, groups=groups)
    assert (found == -255 * 128 * 9 * channels // groups).all()


@pytest.mark.parametrize(
    ("dtype", "value", "depth"), [(torch.int8, -128, 131071), (torch.uint8, 255, 33025)]
)
def test_the_deepest_filter_is_exact(everywhere, dtype, value, depth):
    x = torch.full((1, depth, 1, 1), value, dtype=dtype, device=everywhere)
    assert int8_conv2d(x, x).item() == depth * value**2


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid", 1, (2, 0), [1]], ids=str)
@pytest.mark.parametrize(("size", "dilation"), [((2, 2), 1), ((4, 3), (3, 2))], ids=str)
def test_it_pads_and_does_not_flip_as_conv2d_does(everywhere, padding, size, dilation):
    x, weight = draw(torch.int8, 2, 3, 11, 8), draw(torch.int8, 5, 3, *size)
    expected = F.conv2d(x.double(), weight.double(), None, 1, padding, dilation).int()
    found = int8_conv2d(x.to(everywhere), weight.to(everywhere), None, 1, padding, dilation)
    assert_same(found, expected)


@pytest.mark.parametrize("channels", [1, 4, 64])
def test_an_image_repeated_over_channels_gives_that_many_times_the_result(everywhere, channels):
    image = (torch.arange(224 * 224) % 128).reshape(1, 1, 224, 224)
    expected = F.conv2d(image.float(), torch.ones(1, 1, 3, 3)).int() * channels
    x = image.to(everywhere, torch.int8).repeat(1, channels, 1, 1)
    assert_same(int8_conv2d(x, x.new_ones(1, channels, 3, 3)), expected)


def test_a_thousand_channels_work(everywhere):
    x, weight = draw(torch.uint8, 3, 1000, 2, 2), draw(torch.int8, 1000, 1000, 1, 1)
    assert_matches(everywhere, int8_conv2d, input=x, weight=weight, input_zero_point=7)


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize(
    "geometry",
    [
        {"stride": 2**20},
        {"stride": (300, 1), "padding": (400, 0)},
        {"dilation": (1, 5000), "padding": (0, 5000)},
        {"dilation": 40, "padding": 40},
        {"padding": 20},
    ],
    ids=str,
)
def test_strides_dilations_and_paddings_may_dwarf_the_image(everywhere, geometry, groups):
    x, weight = draw(torch.uint8, 2, 16, 5, 6), draw(torch.int8, 16, 16 // groups, 3, 3)
    arguments = {"input": x, "weight": weight, "groups": groups, "input_zero_point": 3}
    assert_matches(everywhere, int8_conv2d, **arguments, **geometry)


@pytest.mark.parametrize("groups", [1, 32])
def test_a_product_is_rounded_before_the_residual_is_added(everywhere, groups):
    """A fused multiply-add would keep the 2^-24 that rounding (1 + 2^-12)^2 loses."""
    near_one = 1 + 2**-12
    x = torch.zeros(1, 32, 8, 8, dtype=torch.int8, device=everywhere)
    weight = x.new_zeros(32, 32 // groups, 3, 3)
    found = quantized_conv2d(
        x,
        weight,
        torch.full((32,), 2**12 + 1, dtype=torch.int32, device=everywhere),
        padding=1,
        groups=groups,
        input_scale=near_one,
        weight_scale=2**-12,
        residual=torch.full(x.shape, -near_one, device=everywhere),
        residual_scale=near_one,
    )
    assert not found.any()


@pytest.mark.parametrize("out_dtype", BYTES + FLOATS, ids=str)
def test_huge_values_saturate_and_nan_goes_to_the_bottom(everywhere, out_dtype):
    residual = row([torch.inf, -torch.inf, 1e30, -1e30, torch.nan], torch.float32, everywhere)
    x = torch.zeros_like(residual, dtype=torch.int8)
    options = {"output_scale": 1, "output_zero_point": 5} if out_dtype in BYTES else {}
    found = quantized_conv2d(
        x, x[..., :1], **ONES, **options, residual=residual, out_dtype=out_dtype
    )
    if out_dtype in BYTES:
        low, high = torch.iinfo(out_dtype).min, torch.iinfo(out_dtype).max
        assert found.flatten().tolist() == [high, low, high, low, low]
    else:
        assert_same(found, residual.to(out_dtype))


VIEWS = {
    "misaligned": misaligned,
    "transposed": lambda t: t.mT.contiguous().mT,
    "every other column": lambda t: t.repeat_interleave(2, 3)[..., ::2],
    "every other channel": lambda t: misaligned(t.repeat_interleave(2, 1))[:, 1::2],
    "some channels": lambda t: F.pad(t, (0, 0, 0, 0, 16, 0)).to(memory_format=torch.channels_last)[
        :, 16:
    ],
    "cropped": lambda t: F.pad(t, (1, 2, 1, 1)).to(memory_format=torch.channels_last)[
        ..., 1:-1, 1:-2
    ],
    "one image": lambda t: t.to(memory_format=torch.channels_last)[:1].expand_as(t),
    "one channel": lambda t: t[:, :1].expand_as(t),
    "one pixel": lambda t: t[..., :1, :1].contiguous().expand_as(t),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("view", VIEWS)
def test_tensors_may_have_any_strides(everywhere, view):
    for channels, groups in (4, 1), (64, 1), (64, 64):
        shapes = {
            "input": (2, channels, 9, 11),
            "weight": (64, channels // groups, 3, 3),
            "residual": (2, 64, 9, 11),
        }
        arguments = {k: VIEWS[view](draw(torch.int8, *s).to(everywhere)) for k, s in shapes.items()}
        arguments |= {
            "bias": torch.arange(128, dtype=torch.int32, device=everywhere)[1::2],
            "weight_scale": torch.linspace(1e-4, 1e-3, 192, device=everywhere)[1::3],
            "input_scale": 0.5,
            "output_scale": 0.3,
            "residual_scale": 0.1,
        }
        options = {"padding": 1, "groups": groups, "input_zero_point": 9, "out_dtype": torch.int8}
        assert_matches(everywhere, quantized_conv2d, **arguments, **options)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("channels", [1, 8])
def test_the_output_is_laid_out_as_conv2ds_is(device, layout, channels):
    x = draw(torch.int8, 2, channels, 6, 5).to(device, memory_format=layout)
    weight = draw(torch.int8, 4, channels, 3, 3).to(device)
    expected = F.conv2d(x.cpu().float(), weight.cpu().float())
    assert int8_conv2d(x, weight).stride() == expected.stride()


def test_the_batch_may_be_absent_or_empty(everywhere):
    x, weight = draw(torch.int8, 2, 16, 5, 5).to(everywhere), draw(torch.int8, 16, 16, 3, 3)

    def run(x):
        options = {"padding": 1, "residual": x, "residual_scale": 3}
        return quantized_conv2d(x, weight.to(everywhere), **ONES, **options)

    assert_same(run(x[1]), run(x)[1])
    assert_same(run(x[:0]), run(x)[:0])


FORMS = {
    "python": lambda value, device: value.tolist(),
    "numpy": lambda value, device: value.numpy()[()],
    "on the host": lambda value, device: value,
    "on the device": lambda value, device: value.to(device),
    "wide": lambda value, device: value.to(device, torch.promote_types(value.dtype, torch.int64)),
    "double": lambda value, device: (value.double() if value.is_floating_point() else value).to(
        device
    ),
    "broadcast": lambda value, device: value.to(device).reshape(-1, 1, 1, 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_scales_and_zero_points_come_in_any_form(device, form):
    tensors = {
        "input": draw(torch.uint8, 2, 5, 6, 6),
        "weight": draw(torch.int8, 7, 5, 3, 3),
        "residual": draw(torch.int8, 2, 7, 4, 4),
    }
    values = {f"{name}_scale": torch.rand(()) + 1 for name in ("input", "output", "residual")}
    values |= {
        "weight_scale": torch.rand(7) / 500,
        "input_zero_point": draw(torch.uint8),
        "weight_zero_point": draw(torch.int8, 7),
        "output_zero_point": draw(torch.uint8),
        "residual_zero_point": draw(torch.int8),
    }
    expected = reference.quantized_conv2d(**tensors, **values, out_dtype=torch.uint8)
    values = {name: FORMS[form](value, device) for name, value in values.items()}
    assert_same(quantized_conv2d(**to(device, tensors), **values), expected)


def test_the_default_dtype_follows_the_output_scale_and_zero_point():
    x = draw(torch.uint8, 1, 1, 1, 1)
    for options, dtype in (
        ({}, torch.float32),
        ({"output_scale": 1}, torch.uint8),
        ({"output_scale": 1, "output_zero_point": np.int8(-3)}, torch.int8),
        ({"output_scale": 1, "output_zero_point": torch.tensor(3)}, torch.uint8),
    ):
        assert quantized_conv2d(x, x, **ONES, **options).dtype == dtype


def test_the_result_has_no_gradient():
    x, scale = draw(torch.int8, 1, 1, 1, 1), torch.ones(1, 1, 1, 1, requires_grad=True)
    assert not quantized_conv2d(
        x, x, input_scale=scale, weight_scale=1, residual=scale
    ).requires_grad
