"""The rules that pick a tile and size a launch. They are host code, so they need no GPU."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from highway_ext import native
from highway_ext._core.loader import BUILT
from highway_ext.int8 import _paths

pytestmark = pytest.mark.skipif(not BUILT["architectures"], reason="needs a CUDA build")

SHARED_BYTES = 232_448


def plan(batch, inputs, size, outputs, filter, stride=1, residual=False, columns=None, cores=132):
    card = native._Device(native._Tier.hopper, cores, SHARED_BYTES, True, [0] * 17)
    layer = batch, inputs, size, outputs, filter, stride
    plans = (
        each.plan for each in _paths.candidates("hopper", layer, residual=residual, device=card)
    )
    return next((each for each in plans if each and columns in (None, each.columns)), None)


@settings(max_examples=500)
@given(
    st.integers(1, 300),
    st.integers(5, 3000),
    st.integers(1, 300),
    st.integers(1, 700).map(lambda pieces: 16 * pieces),
    st.sampled_from([1, 3, 5, 7, 31, 63]),
    st.integers(1, 8),
    st.booleans(),
    st.sampled_from([None, 64, 128, 256]),
    st.sampled_from([2, 14, 114, 132]),
)
def test_a_plan_covers_the_output_and_fits_the_card(
    batch, inputs, size, outputs, filter, stride, residual, columns, cores
):
    found = plan(batch, inputs, size, outputs, filter, stride, residual, columns, cores)
    width = (size - 1) // stride + 1
    assert found.columns == columns or columns is None
    assert (found.n_tiles - 1) * found.columns < outputs <= found.n_tiles * found.columns
    assert width <= found.pitch and 64 * found.m_tiles >= batch * width * found.pitch
    assert (
        (found.parts - 1) * found.part_m_tiles < found.m_tiles <= found.parts * found.part_m_tiles
    )
    assert found.parts == 1 or found.parts * found.n_tiles <= cores
    assert found.shared_bytes <= SHARED_BYTES
    # A slot is released only once the next is in use, so a ring of one would deadlock.
    assert found.strip_slots >= 2 and (found.resident or found.weight_slots >= 2)


def test_a_row_of_taps_shares_a_strip_unless_the_stride_or_the_waste_forbids():
    assert (plan(8, 64, 56, 64, 3).strip_taps, plan(8, 64, 56, 64, 3).pitch) == (3, 57)
    assert plan(8, 64, 56, 64, 3, stride=2).strip_taps == 1
    assert plan(8, 64, 2, 64, 3).strip_taps == 1


def test_small_weights_stay_and_large_ones_stream():
    assert plan(64, 64, 56, 64, 3).resident
    assert not plan(64, 512, 7, 512, 3).resident


def test_a_shallow_layer_takes_wide_tiles_and_a_small_one_narrow():
    assert plan(64, 64, 56, 256, 1).columns == 256
    assert plan(1, 512, 7, 512, 3).columns == 64


def test_a_stride_past_the_copy_engines_limit_has_no_plan():
    assert plan(1, 64, 56, 64, 3, stride=9) is None


# The generation, the tier, the multiprocessors and a block's shared bytes.
CARDS = {
    "P100": ("pascal", "basic", 56, 49_152),
    "T4": ("turing", "basic", 40, 65_536),
    "RTX 3060": ("ampere", "ampere", 28, 101_376),
    "A100": ("ampere", "ampere", 108, 166_912),
}


def tiles_on(name, layer, **options):
    generation, tier, cores, shared_bytes = CARDS[name]
    card = native._Device(getattr(native._Tier, tier), cores, shared_bytes, True, [0] * 17)
    found = _paths.candidates(generation, layer, device=card, **options)
    return [_paths.tiles()[each.tile] for each in found]


@pytest.mark.parametrize("name", CARDS)
@pytest.mark.parametrize("curved", [False, True])
@pytest.mark.parametrize("layer", [(1, 16, 1, 16, 1, 1), (4096, 512, 56, 2048, 3, 1)])
def test_every_card_has_a_tile_of_its_own_for_any_layer(name, curved, layer):
    tiles = tiles_on(name, layer, curved=curved)
    assert {tile.generation.name for tile in tiles} == {CARDS[name][0]}
    assert not curved or all(tile.general for tile in tiles)


@pytest.mark.parametrize("name", ["T4", "RTX 3060", "A100"])
def test_one_image_splits_its_sums_and_a_batch_takes_large_tiles(name):
    assert tiles_on(name, (1, 512, 7, 512, 3, 1))[0].splits > 1
    large = tiles_on(name, (64, 256, 28, 256, 3, 1))[0]
    assert large.splits == 0 and large.pixels * large.columns >= 128 * 64
