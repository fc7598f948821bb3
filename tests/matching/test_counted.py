"""Long rows of up to 16 bits are counted, and give what ranking them gives."""

from math import inf, nan

import pytest
import torch

from highway_ext import HistogramLoss, HistogramMatching, match_histograms, prepare_reference
from highway_ext.matching import _levels, _operators

from .reference import assert_same, by_skimage, draw_as

HALVES = [torch.float16, torch.bfloat16]
SIXTEEN_BITS = [*HALVES, torch.uint16, torch.int16]
LONG = 70_000


def with_odd_values(dtype, *shape):
    values = draw_as(dtype, *shape)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        odd = [nan, inf, -inf, 0.0, -0.0, limits.max, limits.min, limits.tiny / 4, 1.0]
        values[..., : 3 * len(odd)] = torch.tensor(3 * odd)
    return values


def widened(values):
    """The same values, in a dtype that is always ranked."""
    return values.to(torch.float32 if values.is_floating_point() else torch.int32)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
@pytest.mark.parametrize("lengths", [(LONG, LONG), (20_000, 300), (300, LONG)], ids=str)
def test_results_are_scikit_images(device, dtype, lengths):
    x, reference = (draw_as(dtype, 2, length).to(device) for length in lengths)
    expected = by_skimage(x, reference)
    for target in reference, prepare_reference(reference, dim=1):
        assert_same(match_histograms(x, target, dim=1, dtype=torch.float64), expected)


@pytest.mark.parametrize("dtype", [*SIXTEEN_BITS, torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"nodata": 1}, {"strength": 0.3}, {"ties": "split"}, {"bins": 50}],
    ids=str,
)
def test_counting_gives_what_ranking_does(dtype, options):
    x, reference = with_odd_values(dtype, 2, 20_000), with_odd_values(dtype, 2, LONG)
    mask, kept = torch.rand(20_000) < 0.9, torch.rand(LONG) < 0.9
    preparation = {"dim": 1, "mask": kept, "nodata": options.get("nodata")}
    options = options | {"dim": 1, "mask": mask, "dtype": torch.float64}
    ranked = prepare_reference(widened(reference), **preparation)
    # With bins, only the reference is counted, and x's dtype sets the precision of its bins.
    expected = match_histograms(x if "bins" in options else widened(x), ranked, **options)
    assert_same(
        match_histograms(x, prepare_reference(reference, **preparation), **options), expected
    )
    if "bins" not in options:
        assert_same(match_histograms(x, reference, reference_mask=kept, **options), expected)


@pytest.mark.parametrize("count", [1, 3])
def test_any_layout_and_number_of_threads_gives_the_same_result(threads, count):
    x, reference = draw_as(torch.uint16, 3, 300, 401), draw_as(torch.uint16, 3, 200, 100)
    mask = torch.rand(300, 1) < 0.8
    expected = match_histograms(x.int(), reference.int(), dim=(1, 2), mask=mask).to(x.dtype)
    threads(count)
    interleaved = x.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    cropped = torch.cat([x, x], 2)[..., :401]
    for own in x.clone(), interleaved, cropped:
        for out in torch.empty_like(x), own:
            assert_same(match_histograms(own, reference, dim=(1, 2), mask=mask, out=out), expected)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
def test_a_prepared_row_has_at_most_65536_entries(device, dtype):
    for length in 100, 2**16 - 1, 2**16, 300_000:
        prepared = prepare_reference(draw_as(dtype, 2, length).to(device), dim=1)
        assert prepared._table.shape[1] <= min(length, 2**16)
        assert (prepared + prepared + prepared)._table.shape[1] <= 2**16


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
def test_sorted_samples_turn_into_the_counts_that_counting_gives(device, dtype):
    reference = with_odd_values(dtype, 3, LONG).to(device)
    mask = (torch.rand(3, LONG) < torch.tensor([[0.0], [0.5], [1.0]])).to(device)
    counted = prepare_reference(reference, dim=1, mask=mask)._values
    in_order = _operators.prepare(reference, mask, [1], _operators.SORTED, None, None)
    entries, summary = _levels.from_sorted(*in_order, dtype)
    assert_same(entries, counted.entries)
    assert_same(summary, counted.summary)


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
def test_a_counted_reference_that_holds_nodata_is_refused(dtype):
    reference = torch.arange(LONG).remainder(50).mul(2).to(dtype)
    prepared, x = prepare_reference(reference), reference[:9]
    match_histograms(x, prepared, nodata=7)
    with pytest.raises(ValueError, match="nodata is 8, but reference was made without that"):
        match_histograms(x, prepared, nodata=8)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
def test_what_the_cpu_counted_gives_the_same_bits_on_a_gpu(dtype):
    x, reference = draw_as(dtype, 2, 5000), draw_as(dtype, 2, LONG)
    prepared = prepare_reference(reference, dim=1)
    for each in prepared, prepared + prepared:
        expected = match_histograms(x, each, dim=1)
        assert_same(match_histograms(x.cuda(), each.to("cuda"), dim=1), expected)
        assert_same(HistogramMatching(each, dim=1).cuda()(x.cuda()), expected)
    loss = HistogramLoss(prepared, dim=1)
    torch.testing.assert_close(loss(x), loss.cuda()(x.cuda()).cpu())
