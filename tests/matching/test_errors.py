"""Bad input gets an error that names the argument, and `out` is left alone."""

import re
from math import inf, nan

import pytest
import torch

from highway_ext import (
    Histogram,
    HistogramLoss,
    histogram,
    match_histograms,
    native,
    prepare_reference,
)


def raises(kind, message):
    return pytest.raises(kind, match=re.escape(message))


def test_bad_matching_leaves_out_alone(device):
    x, out = torch.randn(3, 5, device=device), torch.full((3, 5), 7.0, device=device)
    true = torch.ones(5, dtype=torch.bool, device=device)
    prepared = prepare_reference(x, dim=1)
    for change, kind, message in [
        ({"reference": x[:2]}, ValueError, "rows of shape [3], which do not broadcast with the"),
        ({"reference": prepared, "dim": None}, ValueError, "With dim=None, all of x is one row"),
        ({"reference": x[:, :0]}, ValueError, "reference has shape [3, 0], but at least one"),
        ({"reference": [1, 2]}, TypeError, "a Tensor, a Histogram or a PreparedReference"),
        ({"reference": x.to("meta")}, ValueError, "reference is on meta, but x is on"),
        ({"reference": prepared, "reference_mask": true}, ValueError, "reference is not a tensor"),
        ({"x": x.bool()}, TypeError, "x's dtype is torch.bool, but float16,"),
        ({"x": x.to_sparse()}, TypeError, "x's layout is torch.sparse_coo"),
        ({"bins": 0}, ValueError, "bins is 0, but a value from 1 to 16777216"),
        ({"bins": 2.0}, TypeError, "bins is 2.0, but an integer"),
        ({"dim": 2}, IndexError, "dim holds 2, but a dimension from -2 to 1"),
        ({"dim": (1, -1)}, ValueError, "no dimension may come twice"),
        ({"dim": ()}, ValueError, "dim is empty"),
        ({"dim": "1"}, TypeError, "dim is '1'"),
        ({"ties": "drop"}, ValueError, "ties is 'drop', but one of ('keep', 'split')"),
        ({"empty": "drop"}, ValueError, "empty is 'drop', but one of ('error', 'keep')"),
        ({"dtype": "float"}, TypeError, "dtype is 'float', but a torch.dtype"),
        ({"dtype": torch.int8}, TypeError, "dtype is torch.int8, but out's torch.float32"),
        ({"dtype": torch.bool, "out": None}, TypeError, "dtype is torch.bool, but float16,"),
        ({"strength": nan}, ValueError, "strength is nan, but a value from 0 to 1"),
        ({"nodata": "0"}, TypeError, "nodata is '0', but a number"),
        ({"mask": x}, TypeError, "mask's dtype is torch.float32, but torch.bool"),
        ({"mask": true[:4]}, ValueError, "mask has shape [4], which does not broadcast to x's"),
        ({"reference_mask": true[:4]}, ValueError, "reference_mask has shape [4]"),
        ({"out": out[:2]}, ValueError, "out has shape [2, 5], but [3, 5]"),
        ({"out": out[0].expand(3, 5)}, ValueError, "its elements must not overlap"),
        ({"out": out.bool()}, TypeError, "out's dtype is torch.bool"),
    ]:
        with raises(kind, message):
            match_histograms(**{"x": x, "reference": x, "dim": 1, "out": out} | change)
    assert (out == 7).all()


@pytest.mark.parametrize("bins", [None, 4])
def test_a_module_refuses_a_wholly_masked_reference_when_it_is_built(device, bins):
    x, nothing = torch.randn(2, 5, device=device), torch.tensor(False, device=device)
    with raises(ValueError, "every sample of reference is masked"):
        HistogramLoss(x, bins=bins, reference_mask=nothing)
    assert HistogramLoss(x, bins=bins, reference_mask=nothing, empty="keep")(x) == 0


def test_an_inference_tensor_is_written_only_in_inference_mode(device):
    with torch.inference_mode():
        x = torch.zeros(5, device=device)
    with raises(RuntimeError, "out is an inference tensor"):
        match_histograms(x, x + 1, out=x)
    with raises(RuntimeError, "features is an inference tensor"):
        native.matchHistogram(x, torch.ones(4))
    assert not x.any()


def test_a_row_past_the_limit_is_refused(device):
    x = torch.zeros(1, device=device)
    with raises(ValueError, "x has 1 rows of 4294967296 samples, but at most 4294967295"):
        match_histograms(x.expand(2**32), x)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (
            {"range": (2, 1)},
            ValueError,
            "range is [2, 1], but a finite (low, high) with low <= high",
        ),
        ({"range": (0, inf)}, ValueError, "range is [0, inf]"),
        ({"range": 3}, TypeError, "range is 3, but a pair"),
        ({"bins": -1}, ValueError, "bins is -1"),
    ],
)
def test_bad_counting_is_refused(options, kind, message):
    with raises(kind, message):
        histogram(torch.randn(5), **options)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (([[1, 1], [1, -2]], 0, 1), ValueError, "counts[1, 1] is -2"),
        (([1, nan], 0, 1), ValueError, "counts[1] is nan"),
        (([[1, 1], [0, 0]], 0, 1), ValueError, "the sum of counts[1] is 0.0"),
        (([1, 1], 2, 1), ValueError, "high is 1.0, but a value that is at least low"),
        (([1, 1], 0, inf), ValueError, "high is inf"),
        (([[1, 1]] * 3, [0, 0], 1), ValueError, "low's shape is [2]"),
        (([], 0, 1), ValueError, "counts' shape is [0]"),
        (("many", 0, 1), TypeError, "counts is 'many'"),
    ],
)
def test_a_bad_histogram_is_refused_when_it_is_built(arguments, kind, message):
    with raises(kind, message):
        Histogram(*arguments)


def test_the_native_functions_refuse_bad_input():
    with raises(ValueError, "histogram has shape [2, 4], but [3, bins]"):
        native.matchHistogram(torch.randn(3, 5), torch.ones(2, 4))
    with raises(TypeError, "features's dtype is torch.int32"):
        native.matchHistogram(torch.ones(3, 5).int(), torch.ones(3, 4))
    with raises(ValueError, "bins is 0"):
        native.computeHistogram(torch.randn(3, 5), 0)
