"""The block path, at every number of groups and with either number of rows."""

import pytest
import torch

from highway_ext.rnn import _paths

from .cells import CELLS, assert_matches, build, resets_for
from .harness import ragged, tf32

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("always_faster")]

PRECISIONS = [
    (torch.float16, True),
    (torch.bfloat16, True),
    (torch.float32, True),
    (torch.float32, False),
]


def assert_cut_matches(cell, dtype, hidden, cut):
    if not all(
        _paths.plan(hidden, 13, dtype, pass_=p, path="block", cell=cell) for p in _paths.PASSES
    ):
        pytest.skip(f"no block of this card holds hidden size {hidden} in {dtype}")
    layer = build(cell, 5, hidden, recurrent_dropout=0.25, device="cuda", dtype=dtype)
    with _paths.force("block", cut=cut):
        assert_matches(layer, 5, 13, lengths=ragged(5, 13), resets=resets_for(5, 13, "cuda"))


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("dtype", "allows_tf32"), PRECISIONS, ids=str)
def test_every_number_of_groups_matches_the_reference(cell, dtype, allows_tf32):
    with tf32(allows_tf32):
        for groups in range(1, 9):
            if groups == 1 or all(
                _paths.plan(16 * groups, 13, dtype, pass_=p, path="block", cell=cell)
                for p in _paths.PASSES
            ):
                assert_cut_matches(cell, dtype, 15 * groups + 1, groups % 2)


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("dtype", "hidden", "cut"), [(torch.float16, 128, 0), (torch.float32, 50, 1)], ids=str
)
def test_weights_in_shared_memory_match_the_reference(dtype, hidden, cut):
    with tf32(False):
        assert_cut_matches("highway", dtype, hidden, cut)
