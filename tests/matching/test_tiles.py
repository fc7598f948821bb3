"""References add up, and a source lets a scene be matched in tiles."""

import pickle
from math import inf, nan

import pytest
import torch

from highway_ext import Histogram, histogram, match_histograms, prepare_reference

from .reference import DISTRIBUTIONS, FLOATS, INTEGERS, assert_same, draw, draw_as


def prepared(values, **options):
    return prepare_reference(values, dim=-1, **options)


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
@pytest.mark.parametrize("sizes", [(1, 40, 300), (40_000, 100, 30_000), (70_000, 9)], ids=str)
def test_tiles_give_exactly_the_result_of_the_whole(device, dtype, sizes):
    scene = draw_as(dtype, 2, sum(sizes)).to(device)
    reference = draw_as(dtype, 2, sum(sizes) + 7).to(device)
    tiles = scene.split(sizes, -1)
    whole = sum(prepared(tile) for tile in tiles)
    target = sum(prepared(part) for part in reference.chunk(2, -1))
    found = [match_histograms(tile, target, source=whole, dim=-1).cpu() for tile in tiles]
    assert_same(torch.cat(found, -1), match_histograms(scene, reference, dim=-1))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(
    "options",
    [{"nodata": 0}, {"strength": 0.4}, {"dtype": torch.int16, "nodata": 5}, {"empty": "keep"}],
    ids=str,
)
def test_tiles_keep_every_option_and_missing_sample(device, distribution, options):
    scene, reference = draw(distribution, 2, 3, 900), (30 * torch.randn(3, 500)).round()
    scene[..., 5:9] = torch.tensor([nan, inf, -inf, -0.0])
    mask = torch.rand(3, 900) < 0.8
    mask[:, :2], mask[1] = False, False
    scene, reference, mask = (each.to(device) for each in (scene, reference, mask))
    pairs = list(zip(scene.split([2, 98, 800], -1), mask.split([2, 98, 800], -1), strict=True))
    whole = sum(prepared(tile, mask=part, nodata=options.get("nodata")) for tile, part in pairs)
    found = [
        match_histograms(tile, reference, source=whole, dim=-1, mask=part, **options)
        for tile, part in pairs
    ]
    expected = match_histograms(scene, reference, dim=-1, mask=mask, **options)
    assert_same(torch.cat(found, -1), expected)


def test_one_source_serves_every_frame_in_place(device):
    video = draw_as(torch.uint8, 4, 20, 30, 3).to(device)
    reference = draw_as(torch.uint8, 10, 10, 3).to(device)
    expected = match_histograms(video, reference[None], dim=(0, 1, 2))
    source = prepare_reference(video, dim=(0, 1, 2))
    match_histograms(video, reference, source=source, dim=(-3, -2), out=video)
    assert_same(video, expected)


def test_a_value_that_the_source_lacks_goes_to_the_one_below_or_to_the_nearer_end(device):
    source = prepare_reference(torch.tensor([1.0, 1, 2, 3], device=device))
    x = torch.tensor([-inf, 0, 1, 1.5, 2, 3, 4, inf], device=device)
    reference = torch.tensor([10.0, 20, 30, 40], device=device)
    assert match_histograms(x, reference, source=source).tolist() == [20] * 4 + [30] + [40] * 3


def test_a_histogram_as_source_is_uniform_within_each_bin(device):
    x = torch.tensor([-5.0, 0, 1, 2, 3, 4, 9], device=device)
    found = match_histograms(x, Histogram([1], 0, 8), source=Histogram([3, 1], 0, 4))
    assert found.tolist() == [0, 0, 3, 6, 7, 8, 8]


@pytest.mark.parametrize("limits", [(0, 256), (0, 255), None], ids=str)
def test_a_histogram_with_a_bin_for_each_integer_is_an_exact_source(device, limits):
    x, reference = draw_as(torch.uint8, 2, 3000).to(device), torch.randn(2, 700).to(device)
    options = {"dim": -1, "dtype": torch.float32}
    source = histogram(x, 256, range=limits, dim=-1)
    found = match_histograms(x, reference, source=source, **options)
    assert_same(found, match_histograms(x, reference, **options))


def test_a_binned_source_is_off_by_at_most_the_share_of_a_bin(device):
    x = torch.randn(5000, device=device)
    counted, flat = histogram(x, 100), Histogram([1], 0, 1)
    for source in counted, prepare_reference(x, bins=100):
        error = match_histograms(x, flat, source=source) - match_histograms(x, flat)
        assert error.abs().max() <= counted.counts.max() / 5000


KINDS = {
    "exact": prepared,
    "binned": lambda values: prepared(values, bins=37),
    "histogram": lambda values: histogram(values, 64, dim=-1),
    "part of the range": lambda values: histogram(values, 7, range=(0.5, 90), dim=-1),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8, torch.int32], ids=str)
@pytest.mark.parametrize("make_source", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("make_reference", KINDS.values(), ids=KINDS)
def test_any_source_keeps_order_and_gives_both_devices_the_same_bits(
    device, dtype, make_source, make_reference
):
    x, seen, wanted = (
        (scale * torch.randn(shape)).clamp(-128, 127).to(dtype)
        for scale, shape in [(50, (2, 3, 600)), (30, (2, 1, 900)), (40, (3, 800))]
    )
    source, reference = make_source(seen), make_reference(wanted)
    expected = match_histograms(x, reference, source=source, dim=-1)
    assert (expected.gather(-1, x.argsort()).double().diff() >= 0).all()
    found = match_histograms(x.to(device), reference.to(device), source=source.to(device), dim=-1)
    assert_same(found, expected)


def test_a_source_of_billions_of_samples_is_exact(device):
    x = draw_as(torch.uint16, 2**16 - 1).to(device)
    source = prepare_reference(x)
    for _ in range(16):
        source += source
    assert_same(match_histograms(x, source, source=source), x)
    with pytest.raises(ValueError, match="a row of 8589803520 samples, but at most 4294967295"):
        source + source


@pytest.mark.usefixtures("fresh_compiler")
def test_a_call_with_a_source_compiles_and_passes_the_gradient_through(device):
    x = torch.randn(2, 50, device=device, requires_grad=True)
    source, reference = prepared(2 * x), torch.rand(2, 30, device=device)
    strength = torch.tensor([0.5, 1.0], device=device)

    def run(x):
        return match_histograms(x, reference, source=source, dim=-1, strength=strength)

    for function in run, torch.compile(run, backend="aot_eager", fullgraph=True):
        found = function(x)
        assert_same(found, run(x))
        assert_same(torch.autograd.grad(found.sum(), x)[0], torch.ones_like(x))


def test_histograms_with_the_same_bins_add_up(device):
    x = torch.randn(3, 500, device=device)
    whole, *parts = (histogram(each, 9, range=(-2, 2), dim=-1) for each in [x, *x.chunk(3, -1)])
    total = pickle.loads(pickle.dumps(sum(parts)))
    for name in "counts", "low", "high":
        assert_same(getattr(total, name), getattr(whole, name))


def test_narrow_counts_do_not_overflow_in_a_sum():
    counts = Histogram(torch.tensor([200, 1], dtype=torch.uint8), 0, 1)
    assert (counts + counts).counts.tolist() == [400, 2]
    assert (counts + Histogram([0.5, 0], 0, 1)).counts.tolist() == [200.5, 1]


def test_binned_references_with_the_same_extremes_add_up(device):
    x = torch.rand(2, 300, device=device)
    x[:, :2] = torch.tensor([0, 1])
    total = prepare_reference(x[0], bins=8) + prepare_reference(x[1], bins=8)
    assert_same(match_histograms(x, total), match_histograms(x, prepare_reference(x, bins=8)))


def test_a_sum_is_refused_if_one_part_counted_nodata():
    x = torch.tensor([0.0, 1, 2])
    total = prepare_reference(x, nodata=0) + prepare_reference(x)
    with pytest.raises(ValueError, match="nodata is 0, but source was made without that"):
        match_histograms(x, x + 1, source=total, nodata=0)
    counts = histogram(x, 2, range=(0, 2)) + histogram(x, 2, range=(0, 2), mask=x > 0)
    with pytest.raises(ValueError, match="nodata is 0, but reference was made without that"):
        match_histograms(x, counts, nodata=0)


X = torch.arange(12.0).view(3, 4)


@pytest.mark.parametrize(
    ("make", "other", "message"),
    [
        (prepared, X[:2], r"right operand has rows \[2\], but the left operand has \[3\]"),
        (prepared, X.double(), "dtype torch.float64, but the left operand has torch.float32"),
        (prepared, X.to("meta"), "device meta, but the left operand has cpu"),
        (KINDS["binned"], X + 1, r"edges differ.* \(0.0, 3.0\) in row \[0\].* \(1.0, 4.0\)"),
        (KINDS["histogram"], X + 1, r"edges differ.* \(0.0, 3.0\) in row \[0\].* \(1.0, 4.0\)"),
        (KINDS["histogram"], X[:2], r"rows \[2\]"),
        (KINDS["histogram"], X.int(), "dtype torch.int32"),
    ],
)
def test_references_that_differ_do_not_add_up(make, other, message):
    with pytest.raises(ValueError, match=message):
        make(X) + make(other)


def test_other_bins_and_other_kinds_do_not_add_up():
    with pytest.raises(ValueError, match="bins 3, but the left operand has 2"):
        histogram(X, 2) + histogram(X, 3)
    with pytest.raises(ValueError, match="bins 3, but the left operand has None"):
        prepared(X) + prepared(X, bins=3)
    with pytest.raises(TypeError, match="another Histogram"):
        histogram(X) + prepare_reference(X)
    with pytest.raises(TypeError, match="unsupported operand"):
        1 + prepared(X)


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        (X, {}, TypeError, "source's type is .*Tensor.*, but a Histogram or"),
        (prepared(X[:2]), {}, ValueError, r"rows of shape \[3\].* the source's \[2\]"),
        (prepared(X.expand(2, 3, 4)), {}, ValueError, r"the source's \[2, 3\]"),
        (prepared(X.byte()), {}, TypeError, "source .* dtype .*uint8, but x's .*float32"),
        (prepared(X), {"ties": "split"}, ValueError, "ties is 'split', but 'keep'"),
        (prepared(X, mask=X > 3), {}, ValueError, "every sample of source is masked.* row 0"),
    ],
)
def test_a_source_that_does_not_fit_is_refused_before_out_is_touched(
    source, options, error, message
):
    out = torch.zeros_like(X)
    with pytest.raises(error, match=message):
        match_histograms(X, X + 1, source=source, dim=-1, out=out, **options)
    assert not out.any()


def test_a_row_whose_source_is_empty_can_be_kept(device):
    x = X.to(device)
    found = match_histograms(x, x + 1, source=prepared(x, mask=x > 3), dim=-1, empty="keep")
    assert_same(found, x + (x > 3))


def test_an_empty_tile_gives_an_empty_result(device):
    x = X.to(device)
    assert match_histograms(x[:, :0], x, source=prepared(x), dim=-1).shape == (3, 0)
