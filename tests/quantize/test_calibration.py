"""Calibration data, the two methods, awkward weights, the report, and bad input."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from highway_ext import quantize_model

from .harness import conv, converted, error, quantize_all, steps
from .models import ResNet, conv_block, settled


def test_any_iterable_of_batches_or_pairs_calibrates_alike(device):
    model, x = nn.Sequential(conv(), nn.ReLU(), conv()).to(device), torch.randn(6, 8, 5, 5)
    x[-1] *= 3  # The last batch has to count.
    expected = quantize_model(model, x.split(2))
    assert expected.get_submodule("0").input_scale.item() == pytest.approx(x.abs().max() / 127)
    pairs = DataLoader(TensorDataset(x, torch.arange(6)), batch_size=2)
    for data in pairs, (batch.to(device) for batch in x.split(2)), [x[:0], *x.double().split(2)]:
        assert torch.equal(quantize_model(model, data)(x.to(device)), expected(x.to(device)))


def test_the_float_model_and_the_data_are_left_as_they_were(device):
    model = nn.Sequential(nn.ReLU(inplace=True), *conv_block(8, 8), nn.Dropout(), nn.PReLU())
    model, x = model.to(device), torch.randn(2, 8, 5, 5, device=device)
    before = copy.deepcopy([model.state_dict(), x])
    quantized = quantize_model(model, [x])
    for tensor in quantized.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close([model.state_dict(), x], before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(module.training for module in quantized.modules())


def test_percentile_clips_an_outlier_and_minmax_does_not(device):
    model, x = conv(kernel_size=1).to(device), torch.randn(8, 8, 64, 64, device=device)
    spoiled = x.clone()
    spoiled[3, 0, 0, 0] = -200
    minmax, percentile = (
        error(quantize_all(model, spoiled.split(2), method=method)(x), model(x))
        for method in ("minmax", "percentile")
    )
    assert percentile < 0.02 and minmax > 0.2


@pytest.mark.parametrize("method", ["minmax", "percentile"])
def test_an_all_zero_batch_gives_usable_scales(device, method):
    model = nn.Sequential(conv(bias=False), nn.ReLU(), conv()).to(device)
    x = torch.rand(2, 8, 6, 6, device=device) - 0.5
    quantized = quantize_model(model, [torch.zeros_like(x)], method=method)
    assert error(quantized(x), model(x)) < 0.03
    assert "nan" not in quantized.report()


def test_a_zero_or_tiny_filter_keeps_its_bias(device):
    model = nn.Sequential(conv())
    with torch.no_grad():
        model[0].weight[:2] = 0
        model[0].weight[2] *= 1e-12
        model[0].bias[:3] = torch.tensor([0.0, 2.0, -3.0])
    found = converted(model, device)(torch.randn(1, 8, 3, 3, device=device))
    torch.testing.assert_close(found[0, :3, 1, 1].cpu(), torch.tensor([0.0, 2.0, -3.0]))


@pytest.mark.parametrize("groups", [1, 2])
def test_the_bias_takes_back_the_mean_shift_that_rounding_makes(device, groups):
    model = conv(64, 4, 1, groups=groups).to(device)
    model.weight.data.fill_(0.4)[:, 0] = 127  # All but one weight of each filter round to zero.
    x = torch.rand(8, 64, 16, 16, device=device)
    x[:, 32:] /= 2
    shift = (quantize_model(model, [x])(x) - model(x)).mean((0, 2, 3))
    assert shift.abs().max() < 0.05  # Left alone, it would be over 3.


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_models_and_inputs_keep_their_dtype(device, dtype):
    model = nn.Sequential(conv(), nn.ReLU(), conv(), nn.PReLU(), conv(), nn.MaxPool2d(2)).to(device)
    x = torch.randn(2, 8, 8, 8, device=device)
    expected = model(x).to(dtype)
    assert error(quantize_model(model, [x]).to(dtype)(x.to(dtype)), expected) < 0.03
    assert error(quantize_model(model.to(dtype), [x])(x.to(dtype)), expected) < 0.03


def test_the_report_points_at_the_layer_that_loses_most():
    x = torch.randn(4, 3, 32, 32)
    model = settled(ResNet(), x)
    model.blocks[0].bn1.bias.data[0] = 200  # One channel now sets the scale for all,
    model.blocks[0].conv2.weight.data[:, 0] = 0  # and its reader has no use for it.
    quantized = quantize_all(model, [torch.zeros_like(x), x], exclude="fc")
    report = quantized.report()
    errors = {name: float(e) for name, e in re.findall(r"^(\S+) .*int8 +(\S+)%$", report, re.M)}
    assert errors.keys() == steps(quantized).keys() - {"average", "pool"}
    assert max(errors, key=errors.get) == "blocks.0.conv2"
    assert re.search(r"blocks.0.conv2 +conv \+ batch_norm \+ add \+ relu +uint8", report)
    assert re.search(r"fc +Linear +it is excluded", report)


def test_converting_nothing_warns():
    with pytest.warns(UserWarning, match="no layer was converted") as caught:
        quantized = quantize_model(conv().double(), [torch.randn(1, 8, 4, 4)])
    assert caught[0].filename == __file__ and "its input is torch.float64" in quantized.report()


X = torch.ones(1, 8, 4, 4)


def filled(value):
    model = nn.Sequential(conv(), conv())
    model[0].weight.data.fill_(value)
    return model


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"model": print}, TypeError, "model's type is .*, but a float, eager nn.Module"),
        ({"model": conv(device="meta")}, ValueError, "model's device is 'meta'"),
        ({"model": filled(3e38)}, ValueError, "the output of 0 ranges from .* to inf"),
        ({"model": filled(torch.nan)[:1]}, ValueError, "0 holds NaN"),
        ({"calibration_data": []}, ValueError, "calibration_data is empty"),
        ({"calibration_data": X}, TypeError, r"an iterable of batches, such as \[batch\]"),
        ({"calibration_data": None}, TypeError, "calibration_data's type"),
        ({"calibration_data": [X, "a.png"]}, TypeError, r"calibration_data\[1\]'s type"),
        ({"calibration_data": [{"a": X, "b": X}]}, ValueError, r"fails on .*\[0\].*forward_fn"),
        ({"forward_fn": 3}, TypeError, "forward_fn is 3, but a function"),
        ({"max_error": -0.1}, ValueError, "max_error is -0.1, but 0 or more"),
        ({"max_error": torch.nan}, ValueError, "max_error is nan"),
        ({"max_error": "low"}, TypeError, "max_error is 'low', but a number or None"),
        ({"calibration_data": [X, X / 0]}, ValueError, r"a value in calibration_data\[1\] is inf"),
        ({"calibration_data": [X[0]]}, ValueError, r"calibration_data\[0\]'s shape is \[8, 4, 4\]"),
        ({"method": "entropy"}, ValueError, "method is 'entropy', but one of"),
        ({"exclude": ["1", "head"]}, ValueError, "an entry of exclude is 'head'"),
        ({"exclude": [1]}, TypeError, "an entry of exclude is 1"),
    ],
)
def test_bad_input_is_refused(changes, kind, message):
    with pytest.raises(kind, match=message):
        quantize_model(**{"model": filled(0.1), "calibration_data": [X], **changes})
