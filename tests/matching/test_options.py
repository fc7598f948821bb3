"""Masks, dimensions, layouts, `out` and gradients, in every mode."""

from math import nan

import pytest
import torch

from highway_ext import histogram, match_histograms, prepare_reference

from .reference import INTEGERS, assert_same, by_skimage, draw, draw_as

MODES = {"exact": {}, "split": {"ties": "split"}, "binned": {"bins": 32}}
modes = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
ordered_modes = pytest.mark.parametrize("mode", [{}, {"bins": 32}], ids=["exact", "binned"])


def test_a_masked_sample_passes_through(device):
    x, reference = torch.tensor([0.0, 1, 2], device=device), torch.tensor([10.0, 20], device=device)
    assert match_histograms(x, reference, mask=x > 0).tolist() == [0, 10, 20]


@ordered_modes
@pytest.mark.parametrize("count", [300, 30000])
@pytest.mark.parametrize(
    ("dtype", "nodata"), [(torch.float32, -9999.9), (torch.uint8, 7), (torch.int8, -128)], ids=str
)
@pytest.mark.parametrize("masked", [False, True])
def test_absent_samples_take_no_part(everywhere, mode, count, dtype, nodata, masked):
    def spoiled():
        values, kind = draw_as(dtype, count), torch.randint(6, (count,))
        values[kind == 0] = nodata
        if dtype.is_floating_point:
            values[kind == 1] = nan
        mask = kind != 2 if masked else torch.tensor(True)
        present = mask & (values != nodata) & ~values.isnan()
        return (
            values.to(everywhere),
            mask.to(everywhere) if masked else None,
            present.to(everywhere),
        )

    (x, mask, present), (reference, reference_mask, reference_present) = spoiled(), spoiled()
    expected = x.clone()
    expected[present] = match_histograms(
        x[present], reference[reference_present], nodata=nodata, **mode
    )
    options = {"mask": mask, "reference_mask": reference_mask, "nodata": nodata, **mode}
    assert_same(match_histograms(x, reference, **options), expected)


def test_nodata_that_the_dtype_cannot_hold_matches_nothing():
    x, reference = torch.tensor([0, 44, 255], dtype=torch.uint8), torch.tensor([1.0, 2, 3])
    for nodata in 300, -1, 44.2, nan:
        assert match_histograms(x, reference, nodata=nodata).tolist() == [1, 2, 3]


@modes
@pytest.mark.parametrize("count", [50, 30000])
def test_a_row_with_nothing_to_match_passes_through(everywhere, mode, count):
    x, reference = torch.randn(2, 3, count, device=everywhere)
    rows = torch.tensor([[True], [False], [True]], device=everywhere)
    found = match_histograms(
        x, reference, dim=1, mask=rows.roll(1), reference_mask=rows, empty="keep", **mode
    )
    assert_same(found[1:], x[1:])
    assert_same(found[0], match_histograms(x[0], reference[0], **mode))


@pytest.mark.parametrize("dim", [(0, 2, 3), (3, -2, 0), (-2, -1), 1, (1, 3), None], ids=str)
def test_dim_names_the_samples_as_in_a_reduction(device, dim):
    x, reference = torch.randn(2, 4, 3, 6, 5)
    samples = sorted(d % 4 for d in ([dim] if dim == 1 else dim or range(4)))

    def as_rows(tensor):
        moved = tensor.movedim(samples, list(range(-len(samples), 0)))
        return moved.flatten(-len(samples)).reshape(-1, moved.shape[-len(samples) :].numel())

    found = match_histograms(x.to(device), reference.to(device), dim=dim)
    assert_same(as_rows(found), by_skimage(as_rows(x), as_rows(reference)).float())
    assert histogram(x.to(device), 7, dim=dim).counts.shape == (*x.sum(dim).shape, 7)


@modes
@pytest.mark.parametrize(
    ("shape", "reference_shape", "result_shape"),
    [
        ((2, 3, 5, 4), (3, 2, 7), (2, 3, 5, 4)),
        ((2, 3, 5, 4), (2, 1, 6, 6), (2, 3, 5, 4)),
        ((2, 3, 5, 4), (9,), (2, 3, 5, 4)),
        ((3, 5, 4), (1, 3, 6, 6), (3, 5, 4)),
        ((1, 5, 4), (2, 3, 6, 6), (2, 3, 5, 4)),
    ],
)
def test_rows_broadcast_from_the_right(device, mode, shape, reference_shape, result_shape):
    x, reference = torch.randn(shape, device=device), torch.randn(reference_shape, device=device)
    found = match_histograms(x, reference, dim=(x.dim() - 2, x.dim() - 1), **mode)
    assert found.shape == result_shape
    rows = torch.broadcast_shapes(shape[:-2], reference_shape[:-2])
    spelled_out = (torch.atleast_2d(t).expand(*rows, -1, -1).contiguous() for t in (x, reference))
    assert_same(found, match_histograms(*spelled_out, dim=(-2, -1), **mode).view(result_shape))


LAYOUTS = {
    "channels last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.mT.contiguous().mT,
    "cropped": lambda t: torch.nn.functional.pad(t, (1, 2, 1, 2))[..., 1:-2, 1:-2],
    "misaligned": lambda t: torch.cat([t.new_zeros(3), t.flatten()])[3:].view_as(t),
}


@modes
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@pytest.mark.parametrize("size", [25, 151])
def test_any_layout_gives_the_same_result_in_place_too(device, mode, layout, dtype, size):
    x, reference = draw_as(dtype, 2, 2, 3, size, size).to(device)
    expected = match_histograms(x, reference, dim=(2, 3), **mode)
    assert_same(match_histograms(layout(x), layout(reference), dim=(2, 3), **mode), expected)
    x = layout(x)
    assert match_histograms(x, reference, dim=(2, 3), out=x, **mode) is x
    assert_same(x, expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
@pytest.mark.parametrize("channels", [2, 3, 4, 5])
def test_interleaved_pictures_equal_planar_ones(device, dtype, channels):
    x, reference = draw_as(dtype, 2, 2, 70001, channels).to(device)
    options = {"nodata": 3, "strength": 0.8}
    planar = match_histograms(x.mT.contiguous().cpu(), reference.mT.cpu(), dim=2, **options)
    assert_same(match_histograms(x, reference, dim=1, **options), planar.mT)


@modes
@pytest.mark.parametrize("count", [100, 30000])
def test_out_may_overlap_the_input_or_the_reference(everywhere, mode, count):
    data = draw("relu", 4, count, device=everywhere)
    expected = match_histograms(data[:3], data[1:], dim=1, **mode)
    assert_same(match_histograms(data[:3], data[1:], dim=1, out=data[1:], **mode), expected)


@modes
@pytest.mark.parametrize("count", [100, 30000])
def test_strength_blends_with_the_input(everywhere, mode, count):
    x, reference = draw("relu", 2, count, device=everywhere).double()
    full = match_histograms(x, reference, **mode)
    assert_same(match_histograms(x, reference, strength=0.25, **mode), x + (full - x) * 0.25)
    assert_same(match_histograms(x, reference, strength=0, **mode), x)


def test_integers_are_rounded_to_nearest_and_saturated(device):
    x = torch.tensor([0, 1, 2, 3, 4, 5], device=device)
    for dtype in INTEGERS:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        reference = torch.tensor([1.5 * low - 9, -0.6, 0.5, 1.5, 2.6, 1.5 * high], device=device)
        found = match_histograms(x, reference, out=torch.empty_like(x, dtype=dtype))
        assert found.tolist() == [low, max(low, -1), 0, 2, 3, high]


@modes
def test_empty_and_scalar_input(device, mode):
    reference = torch.tensor([[3.0, 3.0]], device=device)
    for shape in (0, 5), (5, 0):
        x = torch.empty(shape, device=device)
        assert match_histograms(x, reference, dim=1, **mode).shape == shape
        assert_same(histogram(x, 2, dim=1).counts, torch.zeros(shape[0], 2, dtype=torch.int64))
    assert match_histograms(torch.tensor(1.0, device=device), reference, **mode).item() == 3


@pytest.mark.parametrize("out", ["none", "other", "float64", "in place"])
def test_the_gradient_passes_straight_through(device, out):
    leaf, reference = (torch.randn(2, 9, device=device, requires_grad=True) for _ in range(2))
    x, grad = leaf * 1, torch.randn(2, 9, device=device)
    outs = {"other": torch.empty_like(x), "float64": x.detach().double(), "in place": x}
    found = match_histograms(x, reference, dim=1, strength=0.5, out=outs.get(out))
    assert_same(
        found.detach().float(), match_histograms(leaf, reference, dim=1, strength=0.5).detach()
    )
    found.backward(grad.to(found))
    assert torch.equal(leaf.grad, grad) and reference.grad is None


def test_forward_mode_is_refused_and_not_lost():
    x = torch.randn(9)
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jvp(lambda dual: match_histograms(dual, x), (x,), (x,))


def test_writing_to_out_is_seen_by_autograd():
    saved = torch.randn(9)
    product = saved * torch.randn(9, requires_grad=True)
    match_histograms(saved, prepare_reference(torch.randn(5)), out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@modes
@pytest.mark.parametrize("rows", [1, 7])
def test_any_number_of_threads_gives_the_same_bits(threads, mode, rows):
    x, reference = draw("relu", 2, rows, 100_000)
    found = []
    for count in 1, 3:
        threads(count)
        found.append(match_histograms(x, reference, dim=1, **mode))
    assert_same(*found)


def test_out_may_be_a_negative_view(device):
    x, reference = torch.randn(2, 50, device=device)
    expected, out = match_histograms(x, reference), torch.complex(x, -x).conj().imag
    assert out.is_neg()
    assert_same(match_histograms(out, reference, out=out), expected)
    assert_same(match_histograms(x, reference, out=out.zero_()), expected)
