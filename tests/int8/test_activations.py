"""The activations that are more than a clamp. test_random.py has them in every kernel."""

import pytest
import torch

from highway_ext import quantized_conv2d
from highway_ext.int8._prepared import PreparedConv2d

from . import curves, reference
from .cases import KINDS, describe, draw, padded, random_case, to
from .reference import BYTES, assert_same


def applied(name, x, device, **options):
    """The activation of each value of `x`, which is the residual of a convolution of zeros."""
    x = x.view(1, -1, 1, 16).permute(0, 3, 1, 2).to(device)
    weight = torch.zeros(16, 16, 1, 1, dtype=torch.int8, device=device)
    options |= {"input_scale": 1, "weight_scale": 1, "residual": x, "activation": name}
    found = quantized_conv2d(torch.zeros_like(x, dtype=torch.int8), weight, **options)
    return found.permute(0, 2, 3, 1).flatten().cpu()


def spread():
    tails = torch.logspace(-30, 12, 4096)
    return torch.cat([torch.linspace(-20, 20, 1 << 20), tails, -tails])


@pytest.mark.parametrize("name", curves.CURVES)
def test_a_curve_has_its_formulas_bits_and_is_pytorchs_to_five_digits(device, name):
    x, (formula, function) = spread(), curves.CURVES[name]
    found = applied(name, x, device)
    assert_same(found, formula(x))
    assert ((found - function(x.double())).abs() <= 1e-5 * x.abs().clamp(min=1)).all()


@pytest.mark.parametrize("name", curves.NAMES)
def test_nan_passes_through_a_curve_to_a_float_output(device, name):
    options = {"negative_slope": 0.5} if name == "prelu" else {}
    assert applied(name, torch.full((16,), torch.nan), device, **options).isnan().all()


def test_a_slope_is_one_number_or_one_for_each_channel(device):
    x, slopes = -torch.ones(16), torch.arange(16.0) - 4
    assert_same(applied("leaky_relu", x, device), x * 0.01)
    assert_same(applied("Leaky_ReLU", x, device, negative_slope=0.25), x / 4)
    for given in slopes, slopes.to(device), slopes.tolist():
        assert_same(applied("prelu", x, device, negative_slope=given), -slopes)


@pytest.mark.parametrize(
    ("name", "slope", "message"),
    [
        ("prelu", None, "negative_slope is None, but 'prelu' expects one"),
        ("silu", 0.1, "negative_slope is given, but None is expected"),
        ("prelu", float("inf"), "negative_slope is inf, but a value that is finite"),
        ("prelu", [1.0, 2.0], r"negative_slope has shape \[2\]"),
        ("swoosh", None, "activation is 'swoosh', but None or one of 'relu', .*'silu'"),
    ],
)
def test_a_bad_activation_is_refused(name, slope, message):
    with pytest.raises(ValueError, match=message):
        applied(name, torch.ones(16), "cpu", negative_slope=slope)


@pytest.mark.parametrize("first", [pytest.param(0, marks=pytest.mark.sanitize), 20, 40])
@pytest.mark.parametrize("kind", KINDS)
def test_a_models_layer_has_gains_and_a_late_residual_on_padded_tensors(everywhere, kind, first):
    for seed in range(first, first + 20):
        arguments = dict(random_case(kind, seed)[1][0])
        torch.manual_seed(seed)
        input, residual = arguments.pop("input"), arguments.pop("residual", None)
        arguments["weight"] = draw(torch.int8, *arguments["weight"].shape)
        del arguments["weight_zero_point"]
        if residual is not None and arguments["activation"]:
            arguments["residual_last"] = seed % 2 == 0
        if arguments["activation"] in curves.NAMES or arguments.get("residual_last"):
            arguments["curve_gain"] = torch.rand(len(arguments["weight"])) + 0.5
        expected = reference.quantized_conv2d(input, **arguments, residual=residual)
        dtypes = {"input_dtype": input.dtype, "residual_dtype": getattr(residual, "dtype", None)}
        layer = PreparedConv2d(**to(everywhere, arguments), **dtypes)
        tensors = [x.to(everywhere) for x in (input, residual) if x is not None]
        found = layer(*(padded(x) if x.dtype in BYTES else x for x in tensors))
        assert_same(found, expected, f"{kind} {seed}: {describe(arguments)}")
