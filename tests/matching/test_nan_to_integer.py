"""An integer result has no value for a NaN of x, unless nodata gives it one."""

from math import nan

import pytest
import torch

from highway_ext import match_histograms

from ..cuda import assert_device_refuses

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def pair(length, device="cpu"):
    x = torch.linspace(0, 1, 2 * length, device=device).view(2, length)
    return x, (x * 200 + 10).byte()


@pytest.mark.parametrize("bins", [None, 16])
@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_is_refused_before_anything_is_written(dtype, bins):
    x, reference = pair(21)
    x[-1, -1] = nan
    out = torch.full_like(reference, 7)
    with pytest.raises(ValueError, match=r"x holds NaN, which the result's dtype, .*uint8, cannot"):
        match_histograms(x.to(dtype), reference, dim=1, bins=bins, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("options", [{}, {"nodata": nan}, {"mask": torch.arange(21) != 3}])
def test_neither_a_mask_nor_a_nan_nodata_gives_nan_a_value(options):
    x, reference = pair(21)
    x[0, 3] = nan
    with pytest.raises(ValueError, match="Pass a nodata="):
        match_histograms(x[0], reference[0], dtype=torch.int32, **options)


@pytest.mark.parametrize("bins", [None, 16])
@pytest.mark.parametrize("length", [21, 20_000])
def test_what_the_result_can_hold_is_accepted(everywhere, length, bins):
    x, reference = pair(length, everywhere)
    options = {"dim": 1, "bins": bins, "dtype": torch.uint8}
    assert match_histograms(x, reference, **options).min() >= 10
    assert match_histograms(x, reference, mask=x > 0, **options)[0, 0] == 0
    x[1, 3] = nan
    assert match_histograms(x, reference, nodata=255, **options)[1, 3] == 255
    assert match_histograms(x, reference, dim=1, bins=bins)[1, 3].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("length", "options"),
    [(100, ""), (20_000, ""), (100, "bins=16"), (100, "mask=x > 0")],
    ids=["short", "long", "binned", "masked"],
)
def test_nan_is_asserted_on_the_gpu(length, options):
    code = f"""
        x = torch.rand({length}, device="cuda")
        reference = (x * 255).byte()
        x[-1] = float("nan")
        match_histograms(x, reference, dtype=torch.uint8, {options})
    """
    assert_device_refuses(code, "x holds NaN")
