"""Samples that take no part: nodata, masks of every kind, and references that have none left."""

from math import inf, nan

import numpy as np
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
from highway_ext.compat import skimage

from .reference import FLOATS, INTEGERS, assert_same

MODES = {"exact": {}, "split": {"ties": "split"}, "binned": {"bins": 32}}
modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def holed(dtype, count, nodata):
    values = torch.randint(10, 100, (2, count))
    values[:, ::3] = nodata
    return values.to(dtype)


@pytest.mark.parametrize("bins", [None, 16])
@pytest.mark.parametrize(("dtype", "nodata"), [(torch.uint8, 0), (torch.float16, -9999)], ids=str)
def test_nodata_is_a_mask_wherever_a_reference_is_made(device, bins, dtype, nodata):
    x, reference = (holed(dtype, count, nodata).to(device) for count in (50, 600))
    valid, reference_valid = ((t >= 10) for t in (x, reference))
    options = {"dim": 1, "bins": bins}
    expected = match_histograms(x, reference, mask=valid, reference_mask=reference_valid, **options)
    for given in {"nodata": nodata}, {"mask": reference_valid}:
        prepared = prepare_reference(reference, **given, **options)
        assert_same(match_histograms(x, prepared, nodata=nodata, **options), expected)
        assert_same(HistogramMatching(prepared, nodata=nodata, **options)(x), expected)
    assert_same(HistogramMatching(reference, nodata=nodata, **options)(x), expected)
    assert_same(
        HistogramLoss(reference, nodata=nodata, **options)(x),
        HistogramLoss(reference, reference_mask=reference_valid, **options)(x, valid),
    )
    found, masked = histogram(x, dim=1, nodata=nodata), histogram(x, dim=1, mask=valid)
    assert_same(found.counts, masked.counts)
    assert_same(found.low, masked.low)


@pytest.mark.parametrize("nodata", [0, 55, 255])
@pytest.mark.parametrize("count", [50, 600])
def test_a_reference_that_counts_nodata_is_refused(nodata, count):
    x = holed(torch.uint8, count, nodata)
    for reference in prepare_reference(x), prepare_reference(x, bins=8), histogram(x):
        with pytest.raises(ValueError, match="Give nodata to prepare_reference or histogram"):
            match_histograms(x, reference, nodata=nodata)
        with pytest.raises(ValueError, match="HistogramLoss: nodata is"):
            HistogramLoss(reference, dim=None, nodata=nodata)


def test_a_reference_that_has_no_nodata_need_not_be_told_of_it(device):
    x, clean = holed(torch.uint8, 600, 0).to(device), holed(torch.uint8, 600, 50).to(device)
    for reference in (
        prepare_reference(clean),
        prepare_reference(clean, bins=8),
        histogram(clean, range=(0, 256)),
        histogram(x, 4, range=(0, 256), mask=x > 0),
        Histogram([1], 0, 255),
    ):
        assert_same(match_histograms(x, reference, nodata=0) == 0, x == 0)


@modes
@pytest.mark.parametrize("count", [300, 17001])
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_no_valid_sample_comes_out_as_nodata(everywhere, mode, count, dtype):
    x = torch.randint(30, 127, (count,), device=everywhere).sort().values.to(dtype)
    reference = torch.linspace(-1, 1, 999, dtype=torch.float64, device=everywhere) ** 15 * 9
    for nodata in 0, 20:
        target = reference + nodata + 1e-9
        plain = match_histograms(x, target, **mode).double()
        found = match_histograms(x, target, nodata=nodata, **mode).double()
        assert (found != nodata).all()
        assert_same(found[plain != nodata], plain[plain != nodata])
        assert (found - plain).abs().max() <= (0.125 if dtype.is_floating_point else 1)
        assert mode.get("ties") or (found.diff() >= 0).all()


@pytest.mark.parametrize(
    ("dtype", "nodata", "reference", "expected"),
    [
        (torch.uint8, 0, [-3, 0.2, 9], [1, 1, 9]),
        (torch.uint8, 255, [9, 254.7, 300], [9, 254, 254]),
        (torch.int16, 5, [4.6, 5.4, 9], [4, 6, 9]),
        (torch.float16, 65504, [1, 2, 65500], [1, 2, 65472]),
        (torch.float16, inf, [1, 2, 1e9], [1, 2, 65504]),
        (torch.float32, 0, [-1e-60, 1e-60, 9], [-(2.0**-126), 2.0**-126, 9]),
    ],
)
def test_a_result_steps_off_nodata_to_its_own_side(device, dtype, nodata, reference, expected):
    x = torch.tensor([1, 2, 3], dtype=dtype, device=device)
    reference = torch.tensor(reference, dtype=torch.float64, device=device)
    assert match_histograms(x, reference, nodata=nodata).tolist() == expected


def test_a_blend_steps_off_nodata_too(device):
    x, reference = torch.tensor([[-2], [2]], device=device)
    assert match_histograms(x, reference, strength=0.5, nodata=0).item() == 1


def test_absent_samples_stay_recognisable_in_another_dtype(device):
    x, reference = torch.tensor([[nan, -9, 1], [5, 5, 5]], device=device)
    assert match_histograms(x, reference, nodata=-9, dtype=torch.int8).tolist() == [-9, -9, 5]
    with pytest.raises(ValueError, match=r"nodata is -9, but .* the result's dtype, torch\.uint8"):
        match_histograms(x, reference, nodata=-9, dtype=torch.uint8)


@modes
def test_a_uint8_mask_counts_where_it_is_not_zero(device, mode):
    x, reference = torch.randn(2, 40, device=device)
    mask = (torch.arange(40, device=device) % 3 * 127).byte()
    found, expected = (
        [
            match_histograms(x, reference, mask=each, reference_mask=each, **mode),
            HistogramLoss(reference, dim=0, reference_mask=each, nodata=7, **mode)(x, each),
            histogram(x, mask=each).counts,
        ]
        for each in (mask, mask > 0)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_out_may_overlap_a_mask(device):
    x = torch.randint(3, (3, 40), dtype=torch.uint8, device=device)
    reference = torch.tensor([0, 0, 0, 9], dtype=torch.uint8, device=device)
    expected = match_histograms(x, reference, dim=1, mask=x[0] > 0)
    array = x.cpu().numpy().copy()
    assert_same(match_histograms(x, reference, dim=1, mask=x[0], out=x), expected)
    assert_same(match_histograms(array, reference.cpu(), dim=1, mask=array[0], out=array), expected)


def test_numpy_masked_arrays_are_honoured():
    x, reference = (np.ma.masked_less(np.random.rand(2, count), 0.3) for count in (30, 40))
    extra = np.arange(30) % 4 > 0
    masks = {"mask": ~x.mask & extra, "reference_mask": ~reference.mask}
    expected = match_histograms(x.data, reference.data, dim=1, **masks)
    for target in reference, prepare_reference(reference, dim=1):
        assert_same(match_histograms(x, target, dim=1, mask=extra), expected)
    assert_same(HistogramMatching(reference, dim=1)(x, extra), expected)
    assert histogram(x).counts.sum() == x.count()
    loss = HistogramLoss(reference, dim=1)
    assert loss(x) == loss(x.data, ~x.mask)
    with pytest.raises(ValueError, match=r"mask has shape \[7\]"):
        match_histograms(x, reference, mask=extra[:7])
    match_histograms(x, reference, dim=1, mask=extra, out=x)
    assert_same(torch.from_numpy(x.data), expected)


@pytest.mark.parametrize("channel_axis", [None, -1])
def test_the_drop_in_honours_and_returns_a_mask(channel_axis):
    image, reference = (np.ma.masked_less(np.random.randint(9, size=(n, 1)), 3) for n in (30, 40))
    found = skimage.match_histograms(image, reference, channel_axis=channel_axis)
    valid = image.compressed()[:, None], reference.compressed()[:, None]
    expected = skimage.match_histograms(*valid, channel_axis=channel_axis)
    np.testing.assert_array_equal(found.compressed(), expected[:, 0], strict=True)
    np.testing.assert_array_equal(found.mask, image.mask)
    assert not np.shares_memory(found.mask, image.mask)


def with_a_blank_row(count, device="cpu"):
    x, reference = torch.rand(2, 3, count, device=device)
    reference[1] = nan
    return x, reference, prepare_reference(reference, dim=1), histogram(reference, dim=1)


@modes
def test_a_row_whose_reference_has_no_sample_is_refused(mode):
    x, *references = with_a_blank_row(50)
    before = x.clone()
    for reference in references:
        with pytest.raises(ValueError, match=r'for row 1 of x, .* Pass empty="keep"'):
            match_histograms(x, reference, dim=1, out=x, **mode)
        with pytest.raises(ValueError, match="for row 4 of x"):
            mask = torch.tensor([False, True])[:, None, None]
            HistogramLoss(reference, dim=-1, **mode)(x.expand(2, 3, 50), mask)
    assert_same(x, before)


@modes
@pytest.mark.parametrize("count", [50, 17001])
def test_such_a_row_is_left_alone_on_request_or_if_it_has_none_either(everywhere, mode, count):
    x, *references = with_a_blank_row(count, everywhere)
    mask = torch.tensor([[True], [False], [True]], device=everywhere)
    for reference in references:
        expected = match_histograms(x, reference, dim=1, mask=mask, **mode)
        assert_same(expected[1], x[1])
        assert_same(match_histograms(x, reference, dim=1, empty="keep", **mode), expected)
        assert_same(HistogramMatching(reference, dim=1, empty="keep", **mode)(x), expected)
    assert_same(match_histograms(x, x[:, :0], dim=1, empty="keep", **mode), x)
    assert_same(match_histograms(x[:, :0], x[:, :0], dim=1, **mode), x[:, :0])
