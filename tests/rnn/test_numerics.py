"""Outputs and all gradients against the reference in float64, on every path."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import seed as fixed_seed
from hypothesis import strategies as st
from torch import nn

from highway_ext import HighwayLSTM
from highway_ext.rnn import _paths

from .harness import (
    assert_identical,
    assert_matches_reference,
    assert_near,
    make_inputs,
    make_lstm,
    ragged,
    results_and_gradients,
    tf32,
    tolerance_for,
)

DIRECTIONS = ["forward", "backward", "alternating", "bidirectional"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("highway", [True, False])
@pytest.mark.parametrize(
    ("hidden", "batch"), [(1, 1), (7, 3), (33, 9), (128, 17), (200, 40), (300, 80), (500, 5)]
)
def test_awkward_sizes_match_the_reference(everywhere, dtype, highway, hidden, batch):
    options = {"direction": "alternating", "highway": highway, "recurrent_dropout": 0.25}
    lstm = make_lstm(13, hidden, 2, device=everywhere, dtype=dtype, **options)
    assert_matches_reference(lstm, *make_inputs(lstm, 6, batch), ragged(6, batch))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("bias", [True, False])
def test_full_rows_from_a_zero_state_match_the_reference(everywhere, direction, bias):
    lstm = make_lstm(16, 48, 3, direction=direction, bias=bias, device=everywhere)
    assert_matches_reference(lstm, make_inputs(lstm, 9, 4)[0])


@pytest.mark.parametrize(("hidden", "batch"), [(24, 9001), (256, 333), (512, 700)])
def test_more_rows_than_run_at_once_match_the_reference(everywhere, hidden, batch):
    options = {"direction": "backward", "recurrent_dropout": 0.25, "dtype": torch.float16}
    lstm = make_lstm(8, hidden, device=everywhere, **options)
    assert_matches_reference(lstm, *make_inputs(lstm, 3, batch), ragged(3, batch))


# Each has the layer's dtype, cell, hidden size and batch, and the paths that it is sanitized on.
WAYS = {
    "several tiles": (torch.float16, True, 33, 20, _paths.PATHS),
    "several rounds": (torch.bfloat16, False, 20, 43, ("block", "cluster", "grid")),
    "spilled weights": (torch.float32, True, 390, 3, ("cluster", "grid")),
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("gpu_path", "dtype", "highway", "hidden", "batch"),
    [
        pytest.param(
            path,
            *layer,
            id=f"{path}-{name}",
            marks=[pytest.mark.sanitize] if path in sanitized else [],
        )
        for name, (*layer, sanitized) in WAYS.items()
        for path in _paths.PATHS
    ],
    indirect=["gpu_path"],
)
def test_each_way_of_using_the_chip_matches_the_reference(gpu_path, dtype, highway, hidden, batch):
    options = {"direction": "backward", "highway": highway, "recurrent_dropout": 0.25}
    lstm = make_lstm(5, hidden, device="cuda", dtype=dtype, **options)
    with _paths.force(gpu_path, one_replica=True):
        assert_matches_reference(lstm, *make_inputs(lstm, 3, batch), ragged(3, batch))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "hidden", "batch"),
    [
        pytest.param(torch.float16, 40, 150, id="two rounds", marks=pytest.mark.sanitize),
        pytest.param(torch.float32, 70, 65, id="TF32", marks=pytest.mark.sanitize),
        # At this size racecheck takes minutes, and objects to cuBLAS's kernels.
        pytest.param(torch.bfloat16, 700, 130, id="two tiles, each longer than its ring"),
    ],
)
def test_each_way_of_using_the_warpgroups_matches_the_reference(dtype, hidden, batch):
    if _paths.plan(hidden, batch, dtype, path="bulk") is None:
        pytest.skip("this card has no bulk path")
    lstm = make_lstm(5, hidden, recurrent_dropout=0.25, device="cuda", dtype=dtype)
    with _paths.force("bulk", one_replica=True):
        assert_matches_reference(lstm, *make_inputs(lstm, 5, batch), ragged(5, batch))


@pytest.mark.parametrize(
    ("hidden", "batch", "steps"),
    [pytest.param(20, 11, 4, marks=pytest.mark.sanitize), (72, 150, 3), (7, 3, 35)],
)
def test_packed_rows_match_the_reference(everywhere, hidden, batch, steps):
    options = {"direction": "bidirectional", "recurrent_dropout": 0.25, "dtype": torch.float16}
    lstm = make_lstm(5, hidden, device=everywhere, **options)
    lengths = [max(length, 1) for length in ragged(steps, batch)]
    assert_matches_reference(lstm, *make_inputs(lstm, steps, batch), lengths, packed=True)


def test_a_long_sequence_matches_the_reference(everywhere):
    lstm = make_lstm(8, 72, direction="bidirectional", device=everywhere, dtype=torch.float16)
    assert_matches_reference(lstm, *make_inputs(lstm, 300, 3), [300, 1, 177])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("highway", [True, False])
@pytest.mark.parametrize(
    ("hidden", "batch"),
    [(513, 20), (777, 70), (1024, 64), (1000, 250), (1500, 9), (2048, 3), (4097, 2)],
)
def test_wide_layers_match_the_reference(dtype, highway, hidden, batch):
    lstm = make_lstm(5, hidden, highway=highway, device="cuda", dtype=dtype)
    assert_matches_reference(lstm, *make_inputs(lstm, 5, batch), ragged(5, batch))
    for pass_ in _paths.PASSES:
        plan = _paths.plan(hidden, batch, dtype, pass_=pass_, cell="highway" if highway else "lstm")
        assert _paths.last_taken(pass_) == plan.path.name


@fixed_seed(0)  # Otherwise the examples would depend on the path of this file.
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    features=st.integers(1, 40),
    hidden=st.integers(1, 400),
    steps=st.integers(1, 5),
    batch=st.integers(1, 40),
    direction=st.sampled_from(DIRECTIONS),
    highway=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_random_layers_match_the_reference(
    request, everywhere, features, hidden, steps, batch, direction, highway, dtype
):
    path = request.node.callspec.params["everywhere"]
    if path != "cpu" and not all(
        _paths.plan(hidden, batch, dtype, pass_=pass_, path=path) for pass_ in _paths.PASSES
    ):
        return  # A small card takes what it can of the same examples.
    torch.manual_seed(hidden)
    options = {"direction": direction, "highway": highway, "dtype": dtype}
    lstm = make_lstm(features, hidden, device=everywhere, **options)
    assert_matches_reference(lstm, *make_inputs(lstm, steps, batch), ragged(steps, batch))


@pytest.mark.parametrize("highway", [True, False])
def test_float64_matches_the_reference(device, highway):
    options = {"direction": "bidirectional", "highway": highway, "recurrent_dropout": 0.3}
    lstm = make_lstm(5, 37, 2, device=device, dtype=torch.float64, **options)
    assert_matches_reference(lstm, *make_inputs(lstm, 7, 5), ragged(7, 5))


@pytest.mark.parametrize("highway", [True, False])
def test_gradcheck(device, highway):
    options = {"direction": "alternating", "highway": highway, "recurrent_dropout": 0.3}
    lstm = make_lstm(2, 2, 2, device=device, dtype=torch.float64, **options)
    input, hx = make_inputs(lstm, 3, 3)
    names, parameters = zip(*lstm.named_parameters(), strict=True)

    def run(input, h_0, c_0, *parameters):
        torch.manual_seed(0)
        arguments = input, (h_0, c_0), [2, 0, 3]
        output, state = torch.func.functional_call(
            lstm, dict(zip(names, parameters, strict=True)), arguments
        )
        return output, *state

    assert torch.autograd.gradcheck(run, (input, *hx, *parameters))


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("bias", [True, False])
def test_without_the_highway_it_is_nn_lstm(everywhere, bidirectional, bias):
    theirs = nn.LSTM(10, 20, 2, bias=bias, bidirectional=bidirectional, device=everywhere)
    direction = "bidirectional" if bidirectional else "forward"
    ours = HighwayLSTM(10, 20, 2, direction=direction, highway=False, bias=bias, device=everywhere)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())

    input, hx = make_inputs(ours, 7, 3)
    actual = results_and_gradients(lambda m, x, s: m(x, s), ours, input, hx)
    expected = results_and_gradients(
        lambda m, x, s: m(x.double(), (s[0].double(), s[1].double())), theirs.double(), input, hx
    )
    for name, value in actual.items():
        assert_near(value, expected[name], tolerance_for(ours, input), name)


@pytest.mark.parametrize("hidden", [50, 512])
def test_results_repeat_bit_for_bit(everywhere, hidden):
    lstm = make_lstm(24, hidden, direction="bidirectional", device=everywhere, dtype=torch.float16)
    steps, batch = (40, 150) if everywhere == "cuda" else (4, 9)
    (input, hx), lengths = make_inputs(lstm, steps, batch), ragged(steps, batch)
    first, *others = (
        results_and_gradients(lambda m, x, s: m(x, s, lengths), lstm, input, hx) for _ in range(3)
    )
    for other in others:
        assert_identical(other, first)


def test_inference_gives_the_bits_of_training(everywhere):
    lstm = make_lstm(9, 40, 2, direction="alternating", device=everywhere)
    input, hx = make_inputs(lstm, 6, 11)
    lengths = ragged(6, 11)
    output, state = lstm(input, hx, lengths)
    with torch.inference_mode():
        plain_output, plain_state = lstm(input, hx, lengths)
    assert all(map(torch.equal, (output, *state), (plain_output, *plain_state)))


def test_huge_preactivations_give_finite_results_in_float16(everywhere):
    lstm = make_lstm(4, 24, device=everywhere, dtype=torch.float16)
    with torch.no_grad():
        lstm.bias_ih_l0.copy_(100 * torch.randn(6 * 24).sign())
    input, hx = make_inputs(lstm, 8, 3)
    for name, value in results_and_gradients(lambda m, x, s: m(x, s), lstm, input, hx).items():
        assert value.isfinite().all(), name


def test_the_cell_state_is_kept_in_float32(everywhere):
    # Each step adds a half to c. bfloat16 could not count past 128 that way.
    lstm = HighwayLSTM(1, 1, highway=False, device=everywhere, dtype=torch.bfloat16)
    state = {name: torch.zeros_like(value) for name, value in lstm.state_dict().items()}
    lstm.load_state_dict(state | {"bias_hh_l0": torch.tensor([0.0, 50, 50, 0])})
    _, (_, c_n) = lstm(torch.zeros(400, 1, device=everywhere, dtype=torch.bfloat16))
    assert c_n.item() == 200


@pytest.mark.gpu
def test_float32_follows_the_cudnn_rnn_setting_and_not_the_matmul_one():
    lstm = make_lstm(256, 256, device="cuda")
    input, hx = make_inputs(lstm, 8, 32)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        with tf32(False):
            assert_matches_reference(lstm, input, hx)
            exact, allowed = lstm(input, hx)[0], tolerance_for(lstm, input)
    finally:
        matmul.fp32_precision = before
    with tf32(True):
        assert (lstm(input, hx)[0] - exact).abs().max() > allowed
