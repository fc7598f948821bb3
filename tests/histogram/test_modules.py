"""HistogramLoss and HistogramMatching, and what can be stored."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

from highway_ext import Histogram, HistogramLoss, HistogramMatching, histogram, match_histograms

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


def test_the_loss_leaves_out_masked_and_nan_samples(device):
    loss = HistogramLoss(torch.tensor([[0.0, 10.0]])).to(device)
    x = torch.tensor([[1.0, torch.nan, 13.0, torch.inf]], device=device, requires_grad=True)
    value = loss(x, mask=x < 100)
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


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8], ids=str)
def test_a_state_dict_brings_a_reference_of_any_size_and_form(dtype):
    x, source = torch.randn(3, 8, 8), HistogramMatching(draw_as(dtype, 3, 30, 30))
    other = HistogramMatching(torch.zeros(1, 1))
    other.load_state_dict(source.state_dict())
    for twin in other, copy.deepcopy(source), pickle.loads(pickle.dumps(source)):
        assert_same(twin(x), source(x))


def test_what_version_1_stored_still_gives_its_results():
    stored = torch.load(Path(__file__).with_name("references_v1.pt"))
    assert len(stored["references"]) == 4
    for reference, expected in stored["references"]:
        assert_same(match_histograms(stored["x"], reference, dim=-1), expected)
    loss = HistogramLoss(torch.zeros(1), dim=-1)
    loss.load_state_dict(stored["state_dict"])
    torch.testing.assert_close(loss(stored["x"]), stored["loss"])


def test_a_later_version_is_refused():
    with pytest.raises(ValueError, match=r"format version 2, but this highway_ext reads version 1"):
        Histogram([1], 0, 1).__setstate__({"version": 2})
    loss = HistogramLoss(torch.zeros(2, 2))
    with pytest.raises(ValueError, match="format version 2"):
        loss.load_state_dict(loss.state_dict() | {"format": torch.tensor([2, 0])})
