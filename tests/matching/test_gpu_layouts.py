"""Each layout and dtype has GPU kernels of its own, which must all give the CPU's bits."""

from math import inf, nan

import pytest
import torch

from highway_ext import histogram, match_histograms, prepare_reference

from ..cuda import assert_host_does_not_wait
from .reference import DISTRIBUTIONS, assert_same, draw, draw_as

pytestmark = pytest.mark.gpu
NARROW = [torch.float32, torch.float16, torch.bfloat16]


def interleaved(x):
    return x.mT.contiguous().mT


def shifted(x):
    """One element past an aligned address."""
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


LAYOUTS = {
    "planar": torch.clone,
    "shifted": shifted,
    "interleaved": interleaved,
    "interleaved and shifted": lambda x: shifted(x.mT.contiguous()).mT,
    "some channels": lambda x: interleaved(torch.cat([x, x], -2))[..., : x.shape[-2], :],
}


def assert_layouts_agree(x, reference, **options):
    expected = match_histograms(x, reference, dim=-1, **options)
    options = {name: v.to("cuda") if hasattr(v, "to") else v for name, v in options.items()}
    for name, layout in LAYOUTS.items():
        own = layout(x.cuda())
        is_tensor = torch.is_tensor(reference)
        target = layout(reference.cuda()) if is_tensor else reference.to("cuda")
        for out in None, *[own] * ("dtype" not in options):
            found = match_histograms(own, target, dim=-1, out=out, **options).cpu()
            torch.testing.assert_close(
                found, expected, rtol=0, atol=0, equal_nan=True, msg=f"{name}: {{}}".format
            )


def with_odd_values(x):
    if x.is_floating_point():
        x[..., 5:11] = torch.tensor([nan, inf, -inf, 0.0, -0.0, 1.0])
    return x


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", NARROW[:2], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 301), (1, 40, 260), (1, 2, 17003)], ids=str)
@pytest.mark.parametrize("bins", [None, 256])
def test_small_images(dtype, shape, bins):
    x, reference = (with_odd_values(draw_as(dtype, *shape).relu()) for _ in range(2))
    assert_layouts_agree(x, reference, bins=bins)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 1028), (2, 4, 260)], ids=str)
@pytest.mark.parametrize("ties", ["keep", "split"])
def test_aligned_channels_last_rows(dtype, shape, ties):
    x, reference = with_odd_values(draw_as(dtype, *shape)), draw_as(dtype, *shape)
    own = interleaved(x.cuda())
    for options in {"dtype": torch.float32}, {"out": own}:
        found = match_histograms(own, reference.cuda(), dim=-1, ties=ties, **options)
        assert_same(found, match_histograms(x, reference, dim=-1, ties=ties, dtype=found.dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("shape", [(3, 1, 999), (2, 7, 5001), (2, 96, 700), (1, 4, 90001)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"bins": 1},
        {"bins": 256, "nodata": 0},
        {"bins": 700, "strength": 0.4},
        {"bins": 5000},
        {"bins": 64, "dtype": torch.float64},
        {"bins": 64, "ties": "split"},
        {},
        {"ties": "split", "nodata": 1},
        {"strength": 0.4, "dtype": torch.float64},
    ],
    ids=str,
)
def test_options(dtype, shape, options):
    x, reference = with_odd_values(draw_as(dtype, *shape)), draw("few values", *shape[:2], 800)
    assert_layouts_agree(x, reference, **options)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("count", [3000, 40000])
def test_bins_hold_the_same_samples(distribution, count):
    x, reference = (draw(distribution, 2, 12, count) for _ in range(2))
    assert_layouts_agree(x, prepare_reference(reference, dim=-1, bins=256))
    for limits in None, (-1, 2):
        expected = histogram(x, dim=-1, range=limits).counts
        for layout in LAYOUTS.values():
            assert_same(histogram(layout(x.cuda()), dim=-1, range=limits).counts, expected)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("bins", [256, 96, 1])
def test_samples_on_an_edge_go_to_the_bin_above(dtype, bins):
    edges = torch.arange(-128, 129) / 32
    beside = torch.tensor([-1e-3, -1e-7, -1e-20, 1e-20, 1e-7])
    x = torch.cat([edges, beside, torch.randn(3000).clamp(-4, 4)]).to(dtype)
    x = torch.stack([x, x.relu(), x * 3 + 20, x / 1024])[None]
    assert_layouts_agree(x, torch.randn(1, 4, 900), bins=bins)
    for limits in None, (-1, 2):
        expected = histogram(x, bins, dim=-1, range=limits).counts
        assert_same(histogram(x.cuda(), bins, dim=-1, range=limits).counts, expected)


@pytest.mark.parametrize("dtype", NARROW[::2], ids=str)
@pytest.mark.parametrize("shape", [(700, 17001), (5, 3_000_001), (1, 15_000_001)], ids=str)
def test_binned_rows_that_the_card_cannot_hold_at_once(dtype, shape):
    x, reference = with_odd_values(torch.randn(shape).to(dtype)), torch.randn(shape[0], 500)
    reference[1:2] = nan
    options = {"dim": 1, "bins": 256, "empty": "keep"}
    own = shifted(x.cuda())
    match_histograms(own, reference.cuda(), out=own, **options)
    assert_same(own, match_histograms(x, reference, **options))


@pytest.mark.sanitize
@pytest.mark.parametrize("distribution", ["normal", "heavy-tailed", "few values"])
@pytest.mark.parametrize("count", [700, 9000])
def test_each_way_of_ranking_gives_the_cpus_bits(distribution, count):
    x, reference = draw(distribution, 2, count), torch.randn(2, count).half().float()
    for ties in "keep", "split":
        found = match_histograms(x.cuda(), reference.cuda(), dim=1, ties=ties)
        assert_same(found, match_histograms(x, reference, dim=1, ties=ties))
    assert_same(prepare_reference(x.cuda(), dim=1)._table, prepare_reference(x, dim=1)._table)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.int16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"nodata": 1, "dtype": torch.float32}], ids=str)
def test_counted_rows(gpu, dtype, options):
    x, reference = (with_odd_values(draw_as(dtype, 1, 2, 66_001)) for _ in range(2))
    assert_layouts_agree(x, reference, **options)


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.int16, torch.float16], ids=str)
def test_counted_rows_with_a_mask_and_strengths(rows, dtype):
    x, reference = (with_odd_values(draw_as(dtype, 1, rows, 70_001)) for _ in range(2))
    assert_layouts_agree(x, reference, strength=torch.rand(1, rows))
    assert_layouts_agree(x, reference, mask=torch.rand(70_001) < 0.7)


@pytest.mark.parametrize("values", [[6], [7], [6, 7], [1, 6, 7, 65535], [0, 1]], ids=str)
def test_a_value_may_occur_more_often_than_16_bits_can_count(values):
    x = torch.tensor(values)[torch.randint(len(values), (40_000_000,))].to(torch.uint16)
    assert_same(prepare_reference(x.cuda())._table, prepare_reference(x)._table)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("ties", ["keep", "split"])
def test_rows_that_are_partitioned_twice(distribution, ties):
    x, reference = with_odd_values(draw(distribution, 2, 3_300_000)), draw("relu", 2, 3_100_000)
    found = match_histograms(x.cuda(), reference.cuda(), dim=1, ties=ties)
    assert_same(found[1], match_histograms(x[1], reference[1], ties=ties))


@pytest.mark.sanitize
@pytest.mark.parametrize("bins", [None, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.int16], ids=str)
def test_a_source_and_a_strength_for_each_row(dtype, bins):
    x, seen, reference = (draw_as(dtype, 1, 3, count) for count in (700, 66_000, 300))
    source = prepare_reference(seen, dim=-1, bins=bins)
    assert_layouts_agree(x, reference, source=source, strength=torch.rand(1, 3))


@pytest.mark.parametrize("layout", [torch.clone, interleaved])
def test_a_16_bit_scene_needs_a_few_megabytes_and_no_wait(layout):
    x = layout(torch.randint(4096, (4, 9_000_000), device="cuda").short()).view(torch.uint16)
    reference = prepare_reference(x, dim=1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for source in None, reference:
        assert_host_does_not_wait(
            lambda source=source: match_histograms(x, reference, dim=1, source=source, out=x)
        )
    assert torch.cuda.max_memory_allocated() - before < 4e6
