"""The result's dtype, integer results that would be flattened, and int64."""

from math import inf

import pytest
import torch

from highway_ext import Histogram, HistogramMatching, histogram, match_histograms, prepare_reference

from .reference import FLOATS, INTEGERS, assert_same


def routes(reference):
    binned = [(reference, 8), (prepare_reference(reference, bins=8), None)]
    binned.append((histogram(reference), None))
    exact = [(reference, None), (prepare_reference(reference), None)]
    return exact + binned * bool(reference.isfinite().all())


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (torch.uint8, [0.0, 1.0]),
        (torch.uint8, [0, 511]),
        (torch.uint8, [-256, 9]),
        (torch.uint8, [-90, -3]),
        (torch.uint8, [300, 400]),
        (torch.uint8, [1000]),
        (torch.int8, [-257, 0]),
        (torch.uint16, [0.25, 0.5]),
        (torch.int16, [0, 65535]),
        (torch.int32, [0, inf]),
        (torch.int64, [0, 1e20]),
    ],
)
def test_an_integer_result_that_would_be_flattened_is_refused(dtype, values):
    x = torch.arange(8).to(dtype)
    for reference, bins in routes(torch.tensor(values)):
        with pytest.raises(ValueError, match=r"would flatten\. Pass a dtype="):
            match_histograms(x.float(), reference, bins=bins, out=x)
        with pytest.raises(ValueError, match="would flatten"):
            HistogramMatching(reference, dim=0, bins=bins)(x)
        found = match_histograms(x, reference, bins=bins, dtype=torch.float64)
        assert found[-1] == torch.tensor(values)[-1]
    assert x.tolist() == list(range(8))


@pytest.mark.parametrize("values", [[0, 1], [1.0, 1.0], [0, 1.5], [-255, 510]])
def test_a_reference_just_short_of_that_is_rounded_and_saturated(device, values):
    x = torch.tensor([0] + [9] * 9, dtype=torch.uint8, device=device)
    for reference, bins in routes(torch.tensor(values, device=device)):
        assert match_histograms(x, reference, bins=bins)[-1] == min(round(values[1]), 255)


def test_only_the_bins_that_hold_something_count_as_a_histograms_reach(device):
    x = torch.arange(200, dtype=torch.uint8, device=device)
    assert_same(match_histograms(x, histogram(x, 2048, range=(0, 2048))), x)
    with pytest.raises(ValueError, match="from 0 to 1, which a result of integers from 0 to 255"):
        match_histograms(x, Histogram([1], 0, 1))


def test_out_is_left_alone_when_only_a_late_row_would_be_flattened():
    x, reference = torch.ones(40, 2, dtype=torch.uint8), torch.tensor([[5.0, 9]]).repeat(40, 1)
    reference[-1] /= 10
    with pytest.raises(ValueError, match="would flatten"):
        match_histograms(x, reference, dim=1, bins=2**15, out=x)
    assert (x == 1).all()


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_dtype_gives_what_an_out_of_that_dtype_gets(device, dtype):
    x, reference = torch.rand(2, 50, device=device) * 100
    expected = match_histograms(x, reference, out=torch.empty_like(x, dtype=dtype), dtype=dtype)
    found = match_histograms(x.requires_grad_(), reference, dtype=dtype)
    assert_same(found.detach(), expected)
    assert found.requires_grad == dtype.is_floating_point
    if found.requires_grad:
        assert_same(torch.autograd.grad(found.sum(), x)[0], torch.ones_like(x))


def test_int64_is_exact_wherever_float64_is(device):
    least, most = torch.iinfo(torch.int64).min, torch.iinfo(torch.int64).max
    x = torch.tensor([2**53, least, 2**53 - 1, most, -(2**53)], device=device)
    assert_same(match_histograms(x, x), x)
    found = match_histograms(x, torch.arange(4, device=device), nodata=most)
    assert found.tolist() == [3, 0, 2, most, 1]


def test_an_int64_that_float64_would_round_is_refused():
    small, large = torch.tensor([1, 2]), torch.tensor([1, 2**53 + 1])
    for name, call in [
        ("match_histograms: x", lambda: match_histograms(large, small)),
        ("match_histograms: reference", lambda: match_histograms(small, large)),
        ("prepare_reference: reference", lambda: prepare_reference(large)),
        ("histogram: x", lambda: histogram(large)),
    ]:
        with pytest.raises(ValueError, match=f"{name} holds 9007199254740993, which float64"):
            call()
