"""The operators among PyTorch's machinery."""

import pytest
import torch

from highway_ext import HistogramLoss, histogram, match_histograms, prepare_reference

from .reference import assert_same, draw_as

ops = torch.ops.highway_ext


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
def test_operators_pass_opcheck(device, dtype):
    x, reference = draw_as(dtype, 2, 20, 3).mT.to(device), draw_as(dtype, 3, 30).to(device)
    mask = torch.rand(20, device=device) < 0.8
    torch.library.opcheck(ops.histogram_count, (x, mask, [-1], 5, [0.0, 1.0], 3.0))
    torch.library.opcheck(
        ops.histogram_accumulate, (reference.abs(), x.new_zeros(3), x.new_ones(3))
    )
    for form, bins in [(0, None), (1, 5)] + [(2, None)] * (dtype == torch.uint8):
        torch.library.opcheck(ops.histogram_prepare, (reference, None, [1], form, bins, None))
    others = reference, None, 0, dtype, 0, [-1], None, True, mask, None, 3.0, 0.5, False
    torch.library.opcheck(ops.histogram_match_out, (x, *others, torch.empty_like(x)))
    x.requires_grad_(dtype.is_floating_point)
    for result_dtype in None, torch.float64:
        torch.library.opcheck(ops.histogram_match, (x, *others, result_dtype))


@pytest.mark.usefixtures("fresh_compiler")
def test_it_compiles_into_one_graph(device):
    x, reference = torch.randn(2, 3, 6, 7, device=device)
    loss, prepared = (
        HistogramLoss(reference, nodata=0),
        prepare_reference(reference, dim=(1, 2), bins=8),
    )

    def run(x):
        counted = histogram(reference, 8, dim=(1, 2))
        references = reference, prepared, counted, prepare_reference(reference, dim=(1, 2))
        results = [match_histograms(x, r, dim=(1, 2), strength=0.5) for r in references]
        written = match_histograms(x.detach(), reference, out=torch.empty_like(x))
        return torch.stack([*results, written]), loss(x), counted.counts

    found = []
    for version in run, torch.compile(run, fullgraph=True):
        results, value, counts = version(x.requires_grad_())
        found.append((results, value, counts, *torch.autograd.grad(results.sum() + value, x)))
    assert_same(found[0][0], found[1][0])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("strict", [False, True])
def test_a_module_exports_with_dynamic_sizes(strict):
    module, x = HistogramLoss(torch.rand(3, 9, 9), bins=8), torch.rand(3, 40, 50)
    sizes = {"x": {1: torch.export.Dim("height"), 2: torch.export.Dim("width")}}
    exported = torch.export.export(module, (x,), dynamic_shapes=sizes, strict=strict).module()
    torch.testing.assert_close(exported(x[:, :7, :5]), module(x[:, :7, :5]))


@pytest.mark.parametrize("options", [{}, {"bins": 8}, {"ties": "split"}], ids=str)
def test_it_works_in_deterministic_and_inference_mode(device, options):
    x, reference = torch.randn(2, 3, 20000, device=device)
    expected = match_histograms(x, reference, dim=1, **options)
    torch.use_deterministic_algorithms(True)  # It also fills every new tensor with NaN.
    try:
        with torch.inference_mode():
            copy = x.clone()
            assert_same(match_histograms(copy, reference, dim=1, out=copy, **options), expected)
    finally:
        torch.use_deterministic_algorithms(False)
