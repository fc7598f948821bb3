"""Counting in bins, and the matching that needs no sort."""

from math import inf, nan

import numpy as np
import pytest
import torch

from highway_ext import histogram, match_histograms, native, prepare_reference

from .reference import DISTRIBUTIONS, FLOATS, INTEGERS, assert_same, draw, draw_as

LOWEST = torch.finfo(torch.float32).min


@pytest.mark.parametrize(
    ("x", "dtype", "bins", "range", "counts"),
    [
        ([1, 2, 3], torch.float32, 4, None, [1, 0, 1, 1]),
        ([-1, 127], torch.int8, 2, None, [1, 1]),
        ([-128, 127], torch.int8, 3, None, [1, 0, 1]),
        ([2.7771e38, -1.7855e38], torch.float32, 2, None, [1, 1]),
        ([1.7e308, -1.7e308, 1], torch.float64, 2, None, [1, 2]),
        ([0, 5e-324, 1e-323, 1.5e-323], torch.float64, 3, None, [1, 1, 2]),
        (list(range(116, 129)), torch.float32, 151, (0, 151), [0] * 116 + [1] * 13 + [0] * 22),
        ([5, 5, 5], torch.float32, 3, None, [3, 0, 0]),
        ([LOWEST] * 2, torch.float32, 2, None, [2, 0]),
        ([1] * 5000, torch.float16, 1, None, [5000]),
        ([-inf, 0, 1, nan, inf], torch.float32, 2, None, [1, 1]),
        ([-1, 0, 1, 2, 3], torch.int32, 2, (0, 2), [1, 2]),
        ([nan], torch.float32, 2, None, [0, 0]),
    ],
)
def test_known_counts(everywhere, x, dtype, bins, range, counts):
    found = histogram(torch.tensor(x, dtype=dtype, device=everywhere), bins, range=range)
    assert found.counts.dtype == torch.int64
    assert found.counts.tolist() == counts
    assert found.low.isfinite() and found.high.isfinite()


def test_a_range_may_come_as_an_array_or_as_host_tensors():
    x = torch.tensor([1.0, 2, 3])
    for range in (x.min(), x.max()), np.array([1, 3]), x[::2]:
        assert histogram(x, 4, range=range).counts.tolist() == [1, 0, 1, 1]


def test_counts_go_past_what_float32_can_count(device):
    assert histogram(torch.ones(1, device=device).expand(2**24 + 10), 4).counts[0] == 16_777_226


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize(("count", "bins"), [(40, 8), (5000, 256), (70001, 64), (3000, 8192)])
def test_counts_equal_numpys(everywhere, dtype, count, bins):
    x, mask = draw_as(dtype, 3, count), torch.rand(3, count) < 0.8
    found = histogram(x.to(everywhere), bins, dim=-1, mask=mask.to(everywhere))
    for row in range(3):
        counts, edges = np.histogram(x[row].double()[mask[row]].numpy(), bins)
        assert found.counts[row].tolist() == counts.tolist()
        assert (found.low[row].item(), found.high[row].item()) == (edges[0], edges[-1])


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("count", "bins"), [(3000, 16), (70001, 256), (9000, 5000)])
def test_a_quantile_is_off_by_at_most_its_bins_share(everywhere, distribution, count, bins):
    x = draw(distribution, count).double()
    # Matched to these, a sample becomes the number of samples that are at most it.
    ranks = prepare_reference(torch.arange(1.0, count + 1, device=everywhere))
    found = match_histograms(x.to(everywhere), ranks, bins=bins).cpu()
    exact = torch.searchsorted(x.sort().values, x, right=True)
    bin_of = ((x - x.min()) * bins / (x.max() - x.min())).nan_to_num(0).long().clamp(max=bins - 1)
    rounding = count * torch.finfo(torch.float64).eps * 4
    assert ((found - exact).abs() <= bin_of.bincount()[bin_of] + rounding).all()
    lowest = x == x.min()
    assert torch.equal(found[lowest], exact[lowest].double())


@pytest.mark.parametrize("bins", [3, 151, 256, 100_000])
def test_float32_beside_an_edge_is_binned_as_float64_would_be(device, bins):
    edges = torch.linspace(-1.3, 7.7, bins + 1, device=device)
    x = torch.cat([edges, edges[1:].nextafter(edges[:-1]), edges[:-1].nextafter(edges[1:])]).sort()[
        0
    ]
    assert_same(histogram(x, bins).counts, histogram(x.double(), bins).counts)
    assert (match_histograms(x, x * 100, bins=bins).diff() >= 0).all()


@pytest.mark.parametrize("count", [5000, 70001])
def test_relus_zeros_go_where_the_exact_mode_sends_them(everywhere, count):
    x, reference = draw("relu", count, device=everywhere), draw("normal", 9000, device=everywhere)
    exact = match_histograms(x, reference)[x == 0]
    assert_same(match_histograms(x, prepare_reference(reference), bins=256)[x == 0], exact)
    one_bin = (reference.max() - reference.min()) / 256
    assert (match_histograms(x, reference, bins=256)[x == 0] - exact).abs().max() <= one_bin
    assert not match_histograms(x, (reference - 0.5).relu(), bins=256)[x == 0].any()


@pytest.mark.parametrize("distribution", ["relu", "constant", "heavy-tailed"])
def test_split_ties_take_the_references_distribution(everywhere, distribution):
    x, reference = (draw(name, 40000, device=everywhere) for name in (distribution, "normal"))
    found = match_histograms(x, reference, bins=256, ties="split").sort().values
    quantiles = torch.searchsorted(reference.sort().values, found) / 40000
    # Kolmogorov's bound, at one in a million.
    assert (quantiles - torch.linspace(0, 1, 40000, device=everywhere)).abs().max() < 2.7 / 200


def test_infinities_keep_their_ranks_and_do_not_stretch_the_bins(everywhere):
    x = torch.tensor([-inf, 0, 1, 2, 3, inf], device=everywhere)
    ranks = prepare_reference(torch.arange(6.0, device=everywhere))
    found = match_histograms(x, ranks, bins=6).tolist()
    assert (found[0], found[1], found[4], found[5]) == (0, 1, 4, 5)
    assert 1 <= found[2] <= 2 <= found[3] <= 3


def test_many_short_rows_are_each_binned_with_their_own_reference(device):
    x, reference = torch.randn(2, 5000, 9, device=device)
    expected = match_histograms(x, prepare_reference(reference, dim=1, bins=256), dim=1)
    assert_same(match_histograms(x, reference, dim=1, bins=256), expected)


def test_compute_histogram_counts_each_channel(device):
    x = torch.randn(3, 20, 30, device=device, requires_grad=True)
    assert_same(native.computeHistogram(x, 16), histogram(x, 16, dim=(1, 2)).counts.float())
    assert native.computeHistogram(x[0, 0]).shape == (1, 256)


def test_match_histogram_writes_bin_indices_over_the_features(device):
    features = torch.zeros(3, 2, 4, device=device)
    features[0] = torch.arange(8.0).view(2, 4)
    counts = torch.tensor([[1, -5, 0.5, 0.5], [0, 3, 0, 1], [-1, 0, nan, -2]], device=device)
    features[2], before = 7, counts.clone()
    assert native.matchHistogram(features, counts) is None
    assert features[0].flatten().tolist() == [0] * 4 + [0.5] * 2 + [0.75] * 2
    assert features[1].flatten().sort().values.tolist() == [0.25] * 6 + [0.75] * 2
    assert (features[2] == 7).all()
    assert_same(counts, before)


def test_match_histogram_tells_autograd_that_it_wrote():
    features = torch.randn(2, 9, requires_grad=True).exp()
    native.matchHistogram(features, torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        features.sum().backward()


@pytest.mark.parametrize("of_x", DISTRIBUTIONS)
@pytest.mark.parametrize("of_reference", DISTRIBUTIONS)
def test_float32_arithmetic_is_off_by_a_few_roundings_of_the_references_size(of_x, of_reference):
    x, reference = draw(of_x, 3, 5000), draw(of_reference, 3, 4000)
    narrow, wide = (
        match_histograms(x, reference, dim=1, bins=256, dtype=dtype)
        for dtype in (torch.float32, torch.float64)
    )
    rounding = torch.finfo(torch.float32).eps * reference.abs().amax(1, keepdim=True)
    assert ((narrow - wide).abs() <= 4 * rounding).all()
