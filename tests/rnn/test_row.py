"""The row path, at every number of runs and with every number of steps in the last turns."""

import pytest
import torch

from highway_ext.rnn import _paths

from .cells import CELLS, DTYPES, assert_matches, build, resets_for
from .harness import ragged, tf32

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("always_faster")]

WIDEST = {"gru": 96, "lstm": 96, "highway": 64}


def assert_row_path_matches(cell, dtype, hidden, steps):
    layer = build(cell, 5, hidden, 2, True, recurrent_dropout=0.25, device="cuda", dtype=dtype)
    with _paths.force("row"), tf32(False):
        assert_matches(
            layer, steps, 11, lengths=ragged(steps, 11), resets=resets_for(steps, 11, "cuda")
        )
        assert_matches(layer, steps, 2, has_state=False)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_size_matches_the_reference(cell, dtype):
    for steps, hidden in enumerate([96, 81, 65, 64, 48, 33, 32, 17, 16, 1], start=1):
        if hidden <= WIDEST[cell]:
            assert_row_path_matches(cell, dtype, hidden, steps)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("cell", "dtype", "hidden"), [("lstm", torch.float32, 70), ("highway", torch.half, 9)], ids=str
)
def test_a_last_run_that_is_half_empty_matches_the_reference(cell, dtype, hidden):
    assert_row_path_matches(cell, dtype, hidden, 6)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_wider_layer_has_no_such_path(cell, dtype):
    assert not _paths.plans(WIDEST[cell] + 1, 1, dtype, path="row", cell=cell)
