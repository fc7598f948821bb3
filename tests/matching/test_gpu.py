"""The GPU against the CPU, at scale, and among streams and graphs."""

import pytest
import torch

from highway_ext import Histogram, histogram, match_histograms, native, prepare_reference

from ..cuda import assert_device_refuses, require_memory
from .reference import assert_same, draw, draw_as

pytestmark = pytest.mark.gpu
MODES = [{}, {"ties": "split"}, {"bins": 100}, {"bins": 100, "ties": "split"}]


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int8], ids=str)
@pytest.mark.parametrize("count", [300, 17001])
def test_the_gpu_gives_the_cpus_bits(gpu, dtype, count):
    x, reference = draw_as(dtype, 2, count).clamp(min=0), draw_as(dtype, 2, 5000)
    mask = torch.rand(count) < 0.9 if dtype.is_floating_point else None
    on_gpu = x.cuda(), reference.cuda(), None if mask is None else mask.cuda()
    for mode in MODES:
        found = match_histograms(*on_gpu[:2], dim=1, mask=on_gpu[2], strength=0.7, **mode)
        assert_same(found, match_histograms(x, reference, dim=1, mask=mask, strength=0.7, **mode))
    counts = Histogram(torch.rand(2, 33), -1, 5)
    assert_same(
        match_histograms(on_gpu[0], counts.to(gpu), dim=1), match_histograms(x, counts, dim=1)
    )


@pytest.mark.sanitize
def test_the_gpu_gives_the_cpus_bits_on_a_photograph():
    x, reference = draw_as(torch.uint8, 2, 17001, 3)
    expected = match_histograms(x, reference, dim=0)
    assert_same(match_histograms(x.cuda(), reference.cuda(), dim=0), expected)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("shape", [(1_000_000, 9), (2, 3_000_000), (70000, 4100)], ids=str)
def test_many_rows_and_long_rows_give_the_cpus_bits(mode, shape):
    x, reference = draw("relu", *shape, device="cuda"), draw("normal", *shape, device="cuda")
    found = match_histograms(x, reference, dim=1, **mode)
    rows = torch.linspace(0, shape[0] - 1, min(shape[0], 200)).long()
    assert_same(found[rows], match_histograms(x[rows].cpu(), reference[rows].cpu(), dim=1, **mode))
    assert torch.equal(match_histograms(x, reference, dim=1, **mode), found)


@pytest.mark.sanitize
@pytest.mark.parametrize("count", [300, 17001])
def test_gaps_nodata_and_int64_give_the_cpus_bits(gpu, count):
    x, reference = draw_as(torch.int64, 2, count), draw("few values", 2, 500) + 0.25
    for mode in MODES:
        options = {"dim": 1, "nodata": 0, **mode}
        expected = match_histograms(x, reference, **options)
        assert_same(match_histograms(x.cuda(), reference.cuda(), **options), expected)
    prepared = prepare_reference(reference.cuda(), dim=1)
    found = match_histograms(x.cuda(), prepared, dim=1, bins=100, nodata=0)
    assert_same(found, match_histograms(x, prepared.to("cpu"), dim=1, bins=100, nodata=0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("match_histograms(x[:9], x * torch.nan)", "every sample of reference"),
        ("match_histograms(x, x * torch.nan)", "every sample of reference"),
        ("match_histograms(x, histogram(x, range=(2, 3)), bins=8)", "every sample of reference"),
        ("match_histograms(x.byte(), x)", "would flatten reference. Pass a dtype="),
        ("match_histograms(x, prepare_reference(x.round()), nodata=0)", "made without nodata"),
        ("histogram(x.long() + 2**53 + 1)", "x holds an int64"),
        ("h = histogram(x); h.counts.neg_(); match_histograms(x, h)", "counts must be"),
        ("h = histogram(x); h.low.add_(2); match_histograms(x, h)", "low and high must be"),
    ],
)
def test_what_the_cpu_refuses_is_asserted_on_the_gpu(call, message):
    assert_device_refuses(f"x = torch.rand(20000, device='cuda'); {call}", message)


def test_one_row_of_a_billion_samples():
    require_memory(30e9)
    x = torch.randn(10**9, device="cuda")
    found = match_histograms(x, x * 2)
    assert torch.equal(found, x * 2)
    assert histogram(x).counts.sum() == 10**9


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16], ids=str)
@pytest.mark.parametrize("dim", [1, None])
def test_more_than_two_billion_elements(dtype, dim):
    require_memory(30e9)
    x = torch.arange(128, device="cuda").to(dtype).repeat(5, 2**22)
    assert x.numel() > 2**31
    reference = torch.arange(100, 228, device="cuda").to(dtype)
    match_histograms(
        x, reference, dim=dim, out=x, bins=None if dim or dtype == torch.uint8 else 127
    )
    if dim or dtype == torch.uint8:
        assert torch.equal(x.view(-1, 128), reference.expand(5 * 2**22, 128))
    else:
        assert (x[-1, -128:] - reference).abs().max() <= 2  # A bin of each side.


@pytest.mark.parametrize(
    ("shape", "bins", "most"),
    [
        ((1, 1_400_000), None, 3),
        ((1, 20_000_000), None, 4.1),  # It is partitioned twice.
        ((64, 300_000), None, 3),
        ((2_000_000, 9), None, 3),
        ((1, 20_000_000), 256, 0.001),
        ((2_000_000, 9), 256, 0.1),
    ],
)
@pytest.mark.parametrize("ties", ["keep", "split"])
@pytest.mark.parametrize("small_reference", [False, True])
def test_working_memory_is_bounded(shape, bins, most, ties, small_reference):
    x = torch.randn(shape, device="cuda")
    reference = torch.randn(1, 100, device="cuda") if small_reference else torch.randn_like(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    match_histograms(x, reference, dim=1, bins=bins, ties=ties, out=x)
    assert torch.cuda.max_memory_allocated() - before <= most * (x.nbytes + reference.nbytes)


def test_match_histogram_takes_what_scripts_smoke_test_it_with():
    features, counts = torch.randn(128, 512, 720).cuda(), torch.randn(128, 256).cuda()
    first, before = features[:1].cpu(), counts.clone()
    native.matchHistogram(features, counts)
    native.matchHistogram(first, counts[:1].cpu())
    assert_same(features[:1], first)
    assert features.min() >= 0 and features.max() < 1 and torch.equal(counts, before)
