"""Every way in which the grid path cuts a layer up, and the choice between plans by the clock."""

import pytest
import torch

from highway_ext.rnn import _paths

from ..cuda import assert_host_does_not_wait, capture
from . import cells
from .harness import (
    assert_matches_reference,
    assert_near,
    make_inputs,
    make_lstm,
    ragged,
    tolerance_for,
)

pytestmark = pytest.mark.gpu

CUTS = range(5)
COUNTED = 4  # The backward pass has no such cut, and takes its first.


def assert_cut_matches(cut, dtype, hidden, batch, steps, one_replica=False):
    for pass_, own in ("forward", cut), ("backward", cut % COUNTED):
        plans = _paths.plans(hidden, batch, dtype, pass_=pass_, path="grid")
        if own not in {plan.cut for plan in plans}:
            pytest.skip(f"this card has no such cut for hidden size {hidden} in {dtype}")
    lstm = make_lstm(5, hidden, recurrent_dropout=0.25, device="cuda", dtype=dtype)
    with _paths.force("grid", cut=cut, one_replica=one_replica):
        assert_matches_reference(lstm, *make_inputs(lstm, steps, batch), ragged(steps, batch))


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("hidden", "batch"), [(65, 1), (300, 90), (530, 33), (1030, 17), (1270, 9)]
)
def test_each_cut_matches_the_reference(cut, dtype, hidden, batch):
    assert_cut_matches(cut, dtype, hidden, batch, steps=7)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("dtype", "hidden"), [(torch.half, 1400), (torch.bfloat16, 1536), (torch.float32, 760)], ids=str
)
def test_the_longest_runs_of_an_operand_match_the_reference(cell, dtype, hidden):
    layer = cells.build(cell, 5, hidden, device="cuda", dtype=dtype)
    with _paths.force("grid", cut=0):
        cells.assert_matches(layer, 5, 9, lengths=ragged(5, 9))


@pytest.mark.sanitize
@pytest.mark.parametrize("cut", [0, 3, COUNTED])
def test_blocks_that_take_several_tiles_and_rounds_match_the_reference(cut):
    assert_cut_matches(cut, torch.float16, 70, 41, steps=3, one_replica=True)


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_two_warps_that_divide_a_group_match_the_reference(dtype):
    assert_cut_matches(0, dtype, 70, 13, steps=3, one_replica=True)


@pytest.mark.parametrize("cut", CUTS)
def test_a_replica_of_one_block_matches_the_reference(cut):
    assert_cut_matches(cut, torch.float16, 16, 41, steps=7)


@pytest.mark.parametrize(("hidden", "batch"), [(128, 32), (256, 64), (320, 80), (448, 64)])
def test_directions_that_share_the_card_match_the_reference(hidden, batch):
    lstm = make_lstm(5, hidden, direction="bidirectional", device="cuda", dtype=torch.float16)
    assert_matches_reference(lstm, *make_inputs(lstm, 17, batch), ragged(17, batch))


def test_a_row_of_nan_and_infinity_is_handed_on_and_spoils_no_other():
    lstm = make_lstm(5, 200, device="cuda", dtype=torch.float16)
    input, _ = make_inputs(lstm, 9, 4)
    spoilt = input.detach().clone()
    spoilt[2, 1], spoilt[4, 2] = torch.nan, torch.inf
    with _paths.force("grid"):
        clean, found = lstm(input)[0], lstm(spoilt.requires_grad_())[0]
        (gradient,) = torch.autograd.grad(found, spoilt, torch.ones_like(found))
    assert found[2:, 1].isnan().all() and torch.equal(found[:, ::3], clean[:, ::3])
    assert gradient[:, ::3].isfinite().all()


def benchmark_mode():
    return torch.backends.cudnn.flags(enabled=True, benchmark=True)


@pytest.mark.parametrize(("hidden", "batch", "steps"), [(136, 20, 9), (600, 70, 5), (136, 4, 2)])
def test_benchmark_mode_matches_the_reference_and_times_a_shape_once(hidden, batch, steps):
    lstm = make_lstm(5, hidden, direction="bidirectional", device="cuda", dtype=torch.float16)
    input, hx = make_inputs(lstm, steps, batch)
    with benchmark_mode():
        assert_matches_reference(lstm, input, hx, ragged(steps, batch))
        first = lstm(input, hx)[0]
        assert_host_does_not_wait(lambda: lstm(input, hx))
        assert torch.equal(lstm(input, hx)[0], first)


@torch.no_grad()
def test_benchmark_mode_leaves_a_new_shape_to_the_rates_while_a_graph_is_captured():
    lstm = make_lstm(5, 152, device="cuda", dtype=torch.float16)
    input, _ = make_inputs(lstm, 9, 13)

    def step():
        is_capturing = torch.cuda.is_current_stream_capturing()
        with torch.backends.cudnn.flags(enabled=True, benchmark=is_capturing):
            return lstm(input)[0]

    graph, found = capture(step)
    graph.replay()
    assert torch.equal(found, lstm(input)[0])
    with benchmark_mode():
        assert_near(lstm(input)[0], found, tolerance_for(lstm, input))
