"""HistogramLoss and HistogramMatching."""

import pytest
import torch
import torch.nn.functional as F

from highway_ext import HistogramLoss, HistogramMatching, histogram, match_histograms

from .reference import assert_same, draw_as


@pytest.mark.parametrize("bins", [None, 16])
def test_the_loss_is_the_mean_squared_distance_to_a_matched_copy(device, bins):
    x = torch.randn(2, 3, 8, 8, device=device).relu().requires_grad_()
    style = torch.randn(3, 5, 9, device=device)
    target = match_histograms(x.detach(), style, dim=(-2, -1), bins=bins, ties="split")
    loss = HistogramLoss(style, dim=(1, 2), bins=bins)(x)
    loss.backward()
    torch.testing.assert_close(loss, (x - target).square().mean())
    torch.testing.assert_close(x.grad, 2 * (x - target) / x.numel())


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", [torch.clone, torch.Tensor.t, lambda x: x[:, ::2]])
def test_the_loss_and_its_gradient_are_those_of_mse_loss(device, layout):
    x, style = layout(torch.randn(71, 90, device=device)), torch.randn(9, 9, device=device)
    target = match_histograms(x, style, ties="split")
    losses = HistogramLoss(style)(x.requires_grad_()), F.mse_loss(x, target)
    torch.testing.assert_close(*losses)
    gradients = (torch.autograd.grad(3 * loss, x)[0] for loss in losses)
    torch.testing.assert_close(*gradients, rtol=1e-6, atol=0)


def test_the_loss_has_second_batched_and_functional_derivatives(device):
    loss = HistogramLoss(torch.randn(9, 9, device=device))
    x = torch.randn(4, 5, device=device, requires_grad=True)
    (first,) = torch.autograd.grad(loss(x), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], torch.full_like(x, 0.1))
    scales = torch.tensor([1.0, 2.0], device=device)
    (batched,) = torch.autograd.grad(loss(x), x, scales, is_grads_batched=True)
    torch.testing.assert_close(batched, scales[:, None, None] * first)
    torch.testing.assert_close(torch.func.grad(loss)(x), first)
    torch.testing.assert_close(torch.func.grad(lambda s: s * loss(x))(scales[0]), loss(x))


@pytest.mark.parametrize("options", [{}, {"bins": 4}, {"nodata": 0}], ids=str)
def test_the_loss_of_features_that_hold_nan_is_nan(device, options):
    loss, x = HistogramLoss(torch.rand(3, 3), **options).to(device), torch.rand(4, 4, device=device)
    x[1, 2] = torch.nan
    assert loss(x).isnan() and loss(x * torch.nan).isnan()
    assert loss(x, mask=torch.ones_like(x, dtype=torch.bool)).isnan()
    assert loss(x, mask=~x.isnan()).isfinite()


def test_the_loss_leaves_out_masked_samples_and_nodata(device):
    loss = HistogramLoss(torch.tensor([[0.0, 10.0]]), nodata=torch.nan).to(device)
    x = torch.tensor([[1.0, torch.nan, 13.0, torch.inf]], device=device, requires_grad=True)
    value = loss(x, mask=~x.isinf())
    value.backward()
    assert value.item() == 5 and x.grad.tolist() == [[1, 0, 3, 0]]
    assert loss(x, mask=torch.zeros_like(x, dtype=torch.bool)).item() == 0


def test_a_float16_loss_does_not_overflow():
    x = torch.full((100, 100), 1000.0, dtype=torch.float16)
    assert HistogramLoss(torch.zeros(2, 2))(x).item() == pytest.approx(1e6)


def test_matching_is_the_function_with_a_fixed_reference(device):
    x, reference = draw_as(torch.uint8, 2, 3, 30, 30).to(device)
    mask = torch.rand(30, 30, device=device) < 0.5
    options = {"strength": 0.5, "ties": "Split", "reference_mask": ~mask}
    expected = match_histograms(x, reference, dim=(-2, -1), mask=mask, **options)
    assert_same(HistogramMatching(reference, **options)(x, mask), expected)


def test_the_reference_follows_the_device_but_not_the_dtype(device):
    x, reference = torch.randn(2, 3, 70, 70)
    match = HistogramMatching(histogram(reference, dim=(1, 2)))
    expected = match(x)
    assert_same(match.to(device, torch.float16)(x.to(device)), expected)


@pytest.mark.parametrize("module", [HistogramMatching, HistogramLoss])
@pytest.mark.parametrize("shape", [(30, 45, 3), (2, 8, 8, 1), (9, 9, 4), (120, 110, 13)], ids=str)
def test_the_default_dim_is_refused_for_a_shape_that_is_plainly_channels_last(module, shape):
    x, asks = torch.rand(shape), r"has shape .* looks channels-last, .* Pass dim=\(-3, -2\)"
    with pytest.raises(ValueError, match=f"reference {asks}"):
        module(x.numpy())
    loaded = module(x, dim=(-2, -1))
    for dim in (-2, -1), (-3, -2):
        assert (module(x, dim=dim)(x) == (0 if module is HistogramLoss else x)).all()
    loaded.load_state_dict(module(torch.rand(9, 9)).state_dict())
    with pytest.raises(ValueError, match=f"x {asks}"):
        loaded(x)


@pytest.mark.parametrize("shape", [(3, 30, 3), (8, 512, 3, 3), (64, 8, 4), (64, 64, 8), (90, 3)])
def test_the_default_dim_serves_narrow_features(shape):
    x = torch.rand(shape)
    assert_same(HistogramMatching(x)(x), x)
