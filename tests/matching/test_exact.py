"""Exact matching: scikit-image's values, and the properties that they have."""

from math import inf, nan

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from highway_ext import Histogram, match_histograms, prepare_reference

from .reference import DISTRIBUTIONS, FLOATS, INTEGERS, assert_same, by_skimage, draw, draw_as


@pytest.mark.parametrize(
    ("x", "reference", "expected"),
    [
        ([0, 0, 0, 1], [10, 20, 30, 40], [30, 30, 30, 40]),
        ([1, 2, 3, 4], [0, 10], [0, 0, 5, 10]),
        ([1, 2], [10, 20, nan, nan], [10, 20]),
        ([nan, 2, 1], [10, 20], [nan, 20, 10]),
        ([-0.0, 0.0, 1, 2], [1, 2, 3, 4], [2, 2, 3, 4]),
        ([inf, 0, -inf], [1, 2, 3], [3, 2, 1]),
        ([1, 2, 3, 4], [-inf, 0], [-inf, -inf, -inf, 0]),
        ([1, 2, 3, 4], [0, inf], [0, 0, inf, inf]),
        ([1, 2, 3, 4], [-1.5e308, 1.5e308], [-1.5e308, -1.5e308, 0, 1.5e308]),
        ([7], [1, 2, 3], [3]),
        ([3, 1, 2], [5], [5, 5, 5]),
    ],
)
def test_known_cases(device, x, reference, expected):
    x, reference, expected = (
        torch.tensor(v, dtype=torch.float64) for v in (x, reference, expected)
    )
    assert_same(match_histograms(x.to(device), reference.to(device)), expected)
    if reference.nan_to_num(0, 0, 0).abs().max() < 100:
        assert_same(match_histograms(x.float().to(device), reference.to(device)), expected.float())


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    ("count", "reference_count"), [(9, 9), (257, 100), (4096, 4096), (4097, 9000), (70001, 70001)]
)
def test_it_gives_scikit_images_values(everywhere, distribution, count, reference_count):
    x = draw(distribution, 3, count)
    # A row each of ties nowhere, at the bottom, and throughout.
    reference = torch.cat(
        [draw(name, 1, reference_count) for name in ("normal", "relu", "few values")]
    )
    for a, b in (x, reference), (reference, x):
        out = torch.empty(a.shape, dtype=torch.float64, device=everywhere)
        match_histograms(a.to(everywhere), b.to(everywhere), dim=1, out=out)
        assert_same(out, by_skimage(a, b))


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("count", [50, 3000, 20000])
def test_every_dtype_gives_them_rounded(everywhere, dtype, count):
    x, reference = draw_as(dtype, 2, count), draw_as(dtype, 2, count + 37)
    expected = by_skimage(x, reference)
    if dtype in (torch.float16, torch.bfloat16):
        expected = expected.float()  # As we round. Whether `to` does depends on torch's version.
    expected = expected.to(dtype) if dtype.is_floating_point else expected.round().long().to(dtype)
    assert_same(match_histograms(x.to(everywhere), reference.to(everywhere), dim=1), expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float64], ids=str)
def test_the_reference_may_have_another_dtype(device, dtype):
    x, reference = torch.randn(2, 700), draw_as(dtype, 2, 900)
    found = match_histograms(x.to(device), reference.to(device), dim=1)
    assert_same(found, by_skimage(x, reference).float())


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("count", [1, 100, 4096, 70001])
def test_split_ties_give_a_permutation_of_the_reference(everywhere, distribution, dtype, count):
    x, reference = draw(distribution, 2, count).to(dtype), draw("normal", 2, count).to(dtype)
    found = match_histograms(x.to(everywhere), reference.to(everywhere), dim=1, ties="split").cpu()
    in_order, order = found.sort(stable=True)
    assert_same(in_order, reference.sort().values)
    assert (x.gather(1, order).diff()[in_order.diff() > 0] >= 0).float().mean().nan_to_num(
        1
    ) > 0.999
    assert_same(found, match_histograms(x, reference, dim=1, ties="split"))


def test_split_ties_interpolate_a_reference_of_another_size(device):
    x, reference = torch.arange(4.0, device=device), torch.tensor([0.0, 8.0], device=device)
    assert match_histograms(x, reference, ties="split").tolist() == [0, 2, 6, 8]
    assert match_histograms(reference, x, ties="split").tolist() == [0.5, 2.5]


def test_split_ties_paint_no_gradient_across_a_flat_region(device):
    ramp = torch.arange(10000.0, device=device)
    found = match_histograms(torch.zeros_like(ramp), ramp, ties="split")
    for other in ramp, found.roll(1), found.roll(100):
        assert torch.corrcoef(torch.stack([found, other]))[0, 1].abs() < 0.04  # Four deviations.


def test_a_histogram_is_uniform_within_its_bins(device):
    reference = Histogram([[1, 0, 0.5, 0.5]], 0, 8).to(device)
    x = torch.tensor([4.0, 3, 2, 1], device=device)
    assert match_histograms(x, reference).tolist() == [8, 6, 2, 1]
    assert match_histograms(x, reference, ties="split").tolist() == [7, 5, 1.5, 0.5]


@pytest.mark.parametrize("bins", [None, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_a_prepared_reference_gives_the_same_result(device, bins, dtype):
    x, reference = draw_as(dtype, 2, 3, 600).to(device), draw_as(dtype, 3, 800).to(device)
    mask = torch.rand(800, device=device) < 0.5
    prepared = prepare_reference(reference, dim=1, mask=mask, bins=bins)
    expected = match_histograms(x, reference, dim=2, bins=bins, reference_mask=mask)
    assert_same(match_histograms(x, prepared, dim=2), expected)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    x=st.lists(st.floats(width=32, allow_nan=False) | st.integers(-2, 2), min_size=1, max_size=60),
    reference=st.lists(st.floats(width=32, allow_nan=False) | st.just(0), min_size=1, max_size=60),
    bins=st.sampled_from([None, 1, 7]),
)
def test_it_is_monotone_in_range_and_independent_of_order(device, x, reference, bins):
    x, reference = (torch.tensor(v, dtype=torch.float32, device=device) for v in (x, reference))
    found = match_histograms(x, reference, bins=bins)
    in_order = found[x.argsort()]
    assert (in_order[1:] >= in_order[:-1]).all()
    if bins is None or reference.isfinite().any():
        assert reference.min() <= found.min() and found.max() <= reference.max()
    assert_same(match_histograms(x.flip(0), reference.flip(0), bins=bins), found.flip(0))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(distribution=st.sampled_from(list(DISTRIBUTIONS)), count=st.integers(1, 6000))
def test_it_is_idempotent_and_leaves_its_own_reference_alone(device, distribution, count):
    torch.manual_seed(count)
    x, reference = draw(distribution, count).to(device), draw("relu", count).to(device)
    assert_same(match_histograms(x, x), x)
    for ties in "keep", "split":
        once = match_histograms(x, reference, ties=ties)
        assert_same(match_histograms(once, reference), once)
