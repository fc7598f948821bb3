"""The binned mode gives only values that the reference has, to within a bin."""

from math import inf

import pytest
import torch

from highway_ext import (
    Histogram,
    HistogramLoss,
    HistogramMatching,
    histogram,
    match_histograms,
    prepare_reference,
)

from .reference import DISTRIBUTIONS, assert_same, draw

TIES = pytest.mark.parametrize("ties", ["keep", "split"])
GAPPED = {
    "two modes": lambda: torch.rand(900) + 10 * (torch.rand(900) < 0.3),
    "few values": lambda: draw("few values", 900),
    "heavy-tailed": lambda: draw("heavy-tailed", 900),
    "three samples": lambda: torch.tensor([-4.0, 1, 50]),
    "bytes": lambda: (torch.rand(700) ** 4 * 7).byte() * 37,
    "integers": lambda: (torch.randn(60) * 100).short(),
}


def binned_routes(reference, bins):
    """Each is a reference, and the bins to give with it."""
    yield reference, bins
    yield prepare_reference(reference, bins=bins), None
    yield prepare_reference(reference), bins
    yield histogram(reference, bins), None
    yield histogram(reference, bins), bins


@TIES
@pytest.mark.parametrize("make", GAPPED.values(), ids=GAPPED)
@pytest.mark.parametrize("bins", [5, 256])
def test_no_result_is_more_than_a_bin_from_the_reference(everywhere, ties, make, bins):
    reference = make()
    values = reference.double().unique()
    dtypes = [torch.float64] + [torch.int32] * (not reference.is_floating_point())
    for name, dtype in ((name, dtype) for name in DISTRIBUTIONS for dtype in dtypes):
        x = draw(name, 700).sort().values
        for target, given in binned_routes(reference.to(everywhere), bins):
            options = {"bins": given, "ties": ties, "dtype": dtype}
            found = match_histograms(x.to(everywhere), target, **options).cpu()
            distance = (found[:, None] - values).abs().amin(1).max()
            assert distance <= (values[-1] - values[0]) / bins * (1 + 1e-12), (name, target)
            assert ties == "split" or (found.diff() >= 0).all()
            assert_same(found, match_histograms(x, target.to("cpu"), **options))


@pytest.mark.parametrize("share", [0.2, 0.5, 0.7])
def test_each_side_of_a_gap_gets_its_share_of_a_bin_that_spans_it(device, share):
    x, low = torch.linspace(0, 1, 1000, device=device), round(1000 * share)
    reference = prepare_reference(torch.cat([x[:low], 10 + x[low:]]), bins=256)
    found = match_histograms(x, reference, bins=3)
    assert abs((found < 5).sum() - low) <= 1
    assert (found.diff() > 0).all()


def test_a_reference_of_infinities_gives_infinities(device):
    x = torch.arange(4.0, device=device)
    for reference in [inf], [-inf], [-inf, inf]:
        found = match_histograms(x, torch.tensor(reference, device=device), bins=4)
        assert set(found.tolist()) == set(reference)


@TIES
@pytest.mark.parametrize(
    ("dtype", "low", "integers", "bins"),
    [
        (torch.uint8, 0, 256, 256),
        (torch.uint8, 0, 2, 256),
        (torch.int8, -100, 201, 256),
        (torch.uint16, 60000, 49, 49),
        (torch.int16, -2000, 4001, 5000),
        (torch.int32, 2**31 - 300, 300, 301),
        (torch.int64, -(2**50), 100, 1000),
    ],
)
@pytest.mark.parametrize("count", [49, 17001])
def test_an_integer_image_matched_to_itself_is_unchanged(
    everywhere, ties, dtype, low, integers, bins, count
):
    offsets = (torch.rand(count) ** 3 * integers).long() // 3 * 3
    offsets[:2] = torch.tensor([0, integers - 1])
    x = (low + offsets).to(dtype).to(everywhere)
    for reference, given in binned_routes(x, bins):
        assert_same(match_histograms(x, reference, bins=given, ties=ties), x)
        options = {"dim": None, "bins": given, "ties": ties}
        assert_same(HistogramMatching(reference, dtype=torch.float64, **options)(x), x.double())
        assert HistogramLoss(reference, **options)(x) == 0
    for limits in (low, low + bins), (low - 0.5, low + bins - 0.5):
        counted = histogram(x, bins, range=limits)
        by_hand = Histogram(counted.counts.double() / count, *limits)
        for reference, given in (counted, None), (counted, bins), (by_hand, None):
            assert_same(match_histograms(x, reference, bins=given, ties=ties), x)
