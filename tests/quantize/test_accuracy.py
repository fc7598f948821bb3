"""Per-channel gains, adaptive rounding, max_error, and what the report says of them."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from highway_ext import load_quantized, quantize_model

from .harness import Net, conv, error, float_layers, plan_of, quantize_all, steps


def centred_error(found, expected):
    found, expected = (x.flatten(1) - x.flatten(1).mean(1, True) for x in (found, expected))
    return error(found, expected)


@torch.no_grad()
def spread(first, second, widths):
    """Makes the channels between two layers as wide as `widths`, with the same function."""
    first.weight *= widths.view(-1, 1, 1, 1)
    first.bias *= widths
    second.weight /= widths.view(-1, 1, 1, 1) if second.groups > 1 else widths.view(-1, 1, 1)


@pytest.mark.parametrize(
    ("between", "groups", "within"),
    [(nn.ReLU(), 8, 0.03), (nn.LeakyReLU(), 8, 0.03), (nn.MaxPool2d(2), 1, 0.08)],
    ids=["depthwise", "depthwise after float", "dense"],
)
@torch.no_grad()
def test_one_wide_channel_does_not_cost_the_others_their_precision(device, between, groups, within):
    model, x = nn.Sequential(conv(), between, conv(groups=groups)), torch.randn(8, 8, 16, 16)
    spread(model[0], model[2], torch.tensor([30.0] + [1] * 7))
    model, x = model.to(device), x.to(device)
    quantized = quantize_all(model, [x])
    assert error(quantized(x), model(x)) < within  # With one scale, it would be over 0.1.
    assert torch.equal(load_quantized(model, quantized.state_dict())(x), quantized(x))
    between = model[:2](x)
    assert error(quantized[2](between), model[2](between)) < within


@torch.no_grad()
def test_a_residual_stream_keeps_its_gains_from_block_to_block(device):
    def block():
        layers = {"a": conv(groups=8), "b": conv(kernel_size=1)}
        spread(layers["b"], layers["a"], widths)
        return Net(lambda m, x: x + m.b(m.a(x).tanh()), **layers)

    widths = torch.tensor([30.0] + [1] * 7)
    model = nn.Sequential(block(), block(), block()).to(device)
    x = (torch.randn(8, 8, 12, 12) * widths.view(-1, 1, 1)).to(device)
    quantized = quantize_all(model, [x])
    assert error(quantized(x)[:, 1:], model(x)[:, 1:]) < 0.04
    assert error(quantized[1](x)[:, 1:], model[1](x)[:, 1:]) < 0.04


@pytest.mark.parametrize("groups", [1, 8])
@torch.no_grad()
def test_rounding_errors_cancel_on_smooth_images(groups):
    layer = conv(kernel_size=5, groups=groups, padding=0)
    x = F.interpolate(torch.randn(16, 8, 4, 4), 48, mode="bicubic")
    quantized = quantize_all(layer, [x])[0]
    scale = quantized.weight_scale.view(-1, 1, 1, 1)

    def cost(whole):
        return F.conv2d(x, whole * scale - layer.weight, groups=groups).std((0, 2, 3)).norm()

    assert cost(quantized.weight) < 0.5 * cost((layer.weight / scale).round())


def with_a_fragile_layer():
    """Layer 4 has little work, and reads small differences between large values."""
    model = nn.Sequential(conv(8, 32), nn.ReLU(), conv(32, 8), nn.Softsign(), conv(kernel_size=1))
    model.extend([nn.Tanh(), conv(8, 32), nn.ReLU(), conv(32, 8)]).requires_grad_(False)
    model[3] = Net(lambda m, x: x.tanh() + 40)
    model[4].bias -= 40 * model[4].weight.sum((1, 2, 3))
    return model


def test_the_default_leaves_only_the_costly_layer_in_float(device):
    model, x = with_a_fragile_layer().to(device), torch.randn(8, 8, 12, 12, device=device)
    for layer in model[6], model[8]:
        layer.bias.zero_()
    whole, bounded = quantize_all(model, [x]), quantize_model(model, x.split(3), max_error=0.05)
    assert centred_error(whole(x), model(x)) > 0.05 > centred_error(bounded(x), model(x))
    assert list(steps(bounded)) == ["0", "2", "6", "8"]
    assert "too much accuracy" in float_layers(bounded)["4"]
    assert torch.equal(load_quantized(model, bounded.state_dict())(x), bounded(x))


@pytest.mark.filterwarnings("ignore:quantize_model")
@pytest.mark.parametrize("max_error", [0, 1e-4, 0.003, 0.01, 0.03, 0.2, torch.inf])
def test_max_error_is_met_and_the_report_gives_the_error(max_error):
    model, x = with_a_fragile_layer(), torch.randn(6, 8, 8, 8)
    quantized = quantize_model(model, [x[:4], x[4:]], max_error=max_error)
    found = centred_error(quantized(x), model(x))
    assert found <= max_error + 1e-6
    assert plan_of(quantized).summary.error == pytest.approx(found, rel=1e-3, abs=1e-6)


def test_an_offset_that_all_outputs_share_hides_no_error():
    model, x = (
        Net(lambda m, x: m.a(x).tanh() + 50, a=with_a_fragile_layer()),
        torch.randn(4, 8, 8, 8),
    )
    quantized = quantize_all(model, [x])
    assert plan_of(quantized).summary.error > 100 * error(quantized(x), model(x))


def test_what_a_model_draws_at_random_is_not_taken_for_error(device):
    model = Net(lambda m, x: m.b(m.a(x) + torch.randn_like(x)), a=conv(), b=conv()).to(device)
    quantized = quantize_model(model, [torch.randn(4, 8, 6, 6)])
    assert list(steps(quantized)) == ["a", "b"] and plan_of(quantized).summary.error < 0.03


def test_a_detectors_error_is_measured_before_it_selects():
    def detecting(m, x):
        scores = m.body(x).flatten()
        return scores[scores > scores.median()].sort().values

    model, x = Net(detecting, body=with_a_fragile_layer()), torch.randn(4, 8, 8, 8)
    quantized = quantize_model(model, [x], max_error=0.03)
    found = centred_error(quantized.body(x), model.body(x))
    assert 0 < found < 0.03 and plan_of(quantized).summary.error == pytest.approx(found, rel=1e-3)


def effects_in(report):
    return {name: float(e) / 100 for name, e in re.findall(r"^(\S+) +conv.* (\S+)%$", report, re.M)}


@torch.no_grad()
def test_a_layers_effect_is_the_error_that_it_alone_makes_in_the_output():
    def forward(m, x):
        return m.c((m.a(x).tanh() + 0.1 * m.b(x).tanh()).tanh())

    model, x = Net(forward, a=conv(), b=conv(), c=conv()), torch.randn(16, 8, 8, 8)
    effects = effects_in(quantize_all(model, [x]).report())
    assert effects["b"] < effects["a"] / 4  # Their own errors are alike.
    for name in "abc":
        alone = quantize_all(model, [x], exclude=set("abc") - {name})
        assert effects[name] == pytest.approx(centred_error(alone(x), model(x)), rel=0.35)


def test_the_report_counts_work_and_crossings_and_warns_of_little_work():
    model = nn.Sequential(conv(8, 8, 1), nn.ELU(), conv(8, 8, 1), nn.ReLU(), conv(8, 48, 1))
    x = torch.randn(2, 8, 6, 6)
    report = quantize_model(model, [x]).report()
    assert "Multiply-adds in int8: 100.0%" in report and "int8: 4 (2 in, 2 out)" in report
    with pytest.warns(UserWarning, match="only 25% of the multiply-adds are in int8"):
        report = quantize_model(model, [x], exclude="4").report()
    assert "Multiply-adds in int8: 25.0%" in report and "under half of the work" in report
