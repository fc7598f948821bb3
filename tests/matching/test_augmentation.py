"""A strength for each row, and a list of references to draw from."""

import copy
import pickle
from math import nan

import numpy as np
import pytest
import torch

from highway_ext import HistogramLoss, HistogramMatching, match_histograms, prepare_reference

from .reference import assert_same, draw_as

PIXELS = (-2, -1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.uint8], ids=str)
@pytest.mark.parametrize("options", [{}, {"bins": 20}, {"ties": "split"}, {"nodata": 7}], ids=str)
@pytest.mark.parametrize("side", [9, 130])
def test_each_row_gets_what_its_strength_alone_gives(device, dtype, options, side):
    x, reference = (draw_as(dtype, 2, 2, n, n).to(device) for n in (side, 30))
    mask = torch.rand(side, side, device=device) < 0.9
    options = options | {"dim": PIXELS, "mask": mask}
    strength = torch.tensor([[0, 1], [0.25, 0.7]], dtype=torch.float64)
    found = match_histograms(x, reference, strength=strength.to(device), **options)
    for row in np.ndindex(2, 2):
        alone = match_histograms(x[row], reference[row], strength=strength[row].item(), **options)
        assert_same(found[row], alone)


def test_strengths_follow_their_rows_when_those_go_in_chunks(device):
    x, reference = (draw_as(torch.uint8, 2100, 512).to(device) for _ in range(2))
    chosen = torch.rand(2100) < 0.5
    found = match_histograms(x, reference, dim=1, strength=chosen)
    assert_same(found, match_histograms(x, reference, dim=1).where(chosen[:, None].to(x.device), x))


def test_strengths_broadcast_and_may_keep_the_samples_dimensions(device):
    x, reference = torch.randn(4, 3, 5, 6).to(device), torch.rand(3, 5, 5).to(device)
    each = torch.rand(4, 1)
    expected = match_histograms(x, reference, dim=PIXELS, strength=each.repeat(1, 3))
    for strength in each, each[..., None, None], each.numpy():
        assert_same(match_histograms(x, reference, dim=PIXELS, strength=strength), expected)


@pytest.mark.parametrize(
    ("strength", "error", "message"),
    [
        (torch.tensor([0, 1.5]), ValueError, r"strength\[1\] is 1.5, but a value from 0 to 1"),
        (torch.tensor([nan, 1]), ValueError, r"strength\[0\] is nan"),
        (torch.ones(3), ValueError, r"strength has shape \[3\], but .* the rows' \[2\]"),
        (torch.ones(2, 5), ValueError, r"strength has shape \[2, 5\]"),
        (torch.ones(2, dtype=torch.complex64), TypeError, "strength's dtype is .*complex64"),
        (torch.ones(2, requires_grad=True), ValueError, "strength requires a gradient"),
    ],
)
def test_bad_strengths_are_refused(strength, error, message):
    with pytest.raises(error, match=message):
        match_histograms(torch.rand(2, 5), torch.rand(2, 5), dim=1, strength=strength)


def test_a_module_keeps_its_strengths_in_its_state(device):
    x, reference = torch.randn(2, 3, 8, 8, device=device), torch.rand(3, 5, 5, device=device)
    strength, other = torch.rand(3), HistogramMatching(reference + 1)
    other.load_state_dict(HistogramMatching(reference, strength=strength).state_dict())
    assert_same(other(x), match_histograms(x, reference, dim=PIXELS, strength=strength))


def draws_of(found, x, references, **options):
    """For each image, the one reference that it was matched to, in all its channels."""
    results = [match_histograms(x, each, **{"dim": PIXELS} | options) for each in references]
    fits = torch.stack([(found == result).flatten(-3).all(-1) for result in results], -1)
    assert (fits.sum(-1) == 1).all()
    return fits.int().argmax(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"bins": 16}, {"ties": "split"}], ids=str)
def test_each_image_draws_one_of_the_references_whatever_their_sizes(device, dtype, options):
    references = [draw_as(dtype, 3, side, side).to(device) for side in (5, 20, 260)]
    x = draw_as(dtype, 2, 15, 3, 8, 8).to(device)
    drawn = draws_of(HistogramMatching(references, **options)(x), x, references, **options)
    assert set(drawn.flatten().tolist()) == {0, 1, 2} and not torch.equal(*drawn)


def test_draws_are_even_and_follow_torchs_seed(device):
    module = HistogramMatching([torch.full((1, 2, 2), float(i)) for i in range(4)]).to(device)
    x = torch.rand(4000, 1, 2, 2, device=device)
    torch.manual_seed(1)
    first, second = module(x), module(x)
    torch.manual_seed(1)
    assert torch.equal(module(x), first) and not torch.equal(first, second)
    assert (first[:, 0, 0, 0].long().bincount() - 1000).abs().max() < 150


@pytest.mark.parametrize(
    ("shape", "reference_shape", "dim"),
    [
        ((3, 8, 8), (3, 5, 5), PIXELS),
        ((6, 3, 8, 8), (1, 3, 5, 5), PIXELS),
        ((6, 3, 8, 8), (1, 5, 5), PIXELS),
        ((6, 3, 8, 8), (5, 5), PIXELS),
        ((6, 8, 8, 3), (5, 5, 3), (-3, -2)),
        ((6, 3, 8, 8), (3, 5, 5), (-3, -2, -1)),
        ((6, 3, 8, 8), (3, 5, 5), None),
    ],
)
def test_an_images_channels_share_a_draw_in_any_layout(shape, reference_shape, dim):
    x, references = torch.randn(shape), [torch.rand(reference_shape) + i for i in range(5)]
    found = HistogramMatching(references, dim=dim)(x)
    assert found.shape == shape
    drawn = draws_of(found, x, references, dim=dim)
    assert (len(drawn.unique()) > 1) == (len(shape) == 4 and dim is not None)


def test_each_image_of_a_batch_without_channels_has_its_own_draw():
    module = HistogramMatching([torch.zeros(2, 2), torch.ones(2, 2)])
    assert module(torch.rand(40, 8, 8)).unique().tolist() == [0, 1]


def test_references_in_a_list_may_be_masked_or_prepared():
    x, images = torch.randn(20, 3, 8, 8), torch.rand(2, 3, 6, 6)
    mask = torch.rand(6, 6) < 0.5
    references = [prepare_reference(images[0], dim=PIXELS, mask=mask), images[1]]
    for module in (
        HistogramMatching(references),
        HistogramMatching(list(images), reference_mask=[mask, None]),
    ):
        assert len(draws_of(module(x), x, references).unique()) == 2


@pytest.mark.usefixtures("fresh_compiler")
def test_a_list_survives_storing_and_compiling(device):
    x = torch.randn(9, 3, 8, 8, device=device)
    module = HistogramMatching([torch.rand(3, n, n) for n in (4, 5, 6)]).to(device)
    loaded = HistogramMatching(torch.zeros(1, 1)).to(device)
    loaded.load_state_dict(module.state_dict())
    assert "references=3, rows=[3]" in repr(loaded)
    twins = loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    torch.manual_seed(1)
    expected = module(x)
    for twin in *twins, torch.compile(module, backend="aot_eager", fullgraph=True):
        torch.manual_seed(1)
        assert_same(twin(x), expected)


IMAGE = torch.rand(3, 4, 4)


@pytest.mark.parametrize(
    ("references", "options", "error", "message"),
    [
        ([], {}, ValueError, r"reference is \[\], but at least one reference"),
        ([IMAGE, "cat.png"], {}, TypeError, r"reference\[1\]"),
        ([IMAGE, IMAGE[:2]], {}, ValueError, r"reference\[1\] has rows \[2\], but .* has \[3\]"),
        ([IMAGE, IMAGE.byte()], {}, ValueError, r"reference\[1\] has samples of dtype torch.uint8"),
        ([IMAGE, IMAGE * nan], {}, ValueError, r"every sample of reference\[1\] is masked"),
        ([IMAGE, prepare_reference(IMAGE, dim=PIXELS, bins=4)], {}, ValueError, "has bins 4"),
        ([IMAGE] * 2, {"reference_mask": [None]}, ValueError, "reference_mask's length is 1"),
    ],
)
def test_a_bad_list_is_refused(references, options, error, message):
    with pytest.raises(error, match=message):
        HistogramMatching(references, **options)


def test_the_loss_takes_no_list():
    with pytest.raises(TypeError, match="HistogramLoss: reference"):
        HistogramLoss([IMAGE])
