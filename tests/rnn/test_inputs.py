"""The forms that input takes: lengths, packing, layouts and empty batches."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..contract.arguments import misaligned, sliced, transposed
from ..cuda import assert_device_refuses
from .harness import (
    assert_identical,
    assert_matches_reference,
    assert_near,
    make_inputs,
    make_lstm,
    results_and_gradients,
    tolerance_for,
)


def run_with(lengths):
    return lambda lstm, input, hx: lstm(input, hx, lengths)


def test_unsorted_rows_keep_the_callers_order(everywhere):
    lstm = make_lstm(4, 6, 2, direction="bidirectional", device=everywhere)
    assert_matches_reference(lstm, *make_inputs(lstm, 5, 3), [2, 5, 3])


def test_an_empty_row_returns_its_initial_state(everywhere):
    lstm = make_lstm(4, 6, 2, direction="alternating", recurrent_dropout=0.5, device=everywhere)
    input, hx = make_inputs(lstm, 3, 3)
    found = results_and_gradients(run_with([3, 0, 2]), lstm, input, hx)
    assert torch.equal(found["h_n"][:, 1], hx[0][:, 1])
    assert torch.equal(found["c_n"][:, 1], hx[1][:, 1])
    for name in "output", "grad of input":
        assert not found[name][:, 1].any() and not found[name][2, 2].any()
        assert found[name][:, 0].all()


def test_backward_layer_starts_at_each_rows_last_token(everywhere):
    lstm = make_lstm(4, 6, 3, direction="alternating", device=everywhere)
    input, _ = make_inputs(lstm, 7, 3)
    together, (h_n, _) = lstm(input, lengths=[7, 3, 5])
    alone, (h_n_alone, _) = lstm(input[:3, 1])
    assert_near(together[:3, 1], alone, tolerance_for(lstm, input))
    assert_near(h_n[:, 1], h_n_alone, tolerance_for(lstm, input))


@pytest.mark.parametrize("highway", [True, False])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_padding_reaches_no_result_or_gradient(everywhere, highway, poison):
    lstm = make_lstm(8, 20, 2, direction="bidirectional", highway=highway, device=everywhere)
    (input, hx), lengths = make_inputs(lstm, 5, 4), [5, 0, 2, 4]
    padding = (torch.arange(5)[:, None] >= torch.tensor(lengths))[..., None].to(everywhere)
    grads = [torch.randn(5, 4, 40, device=everywhere), *map(torch.randn_like, hx)]
    clean = results_and_gradients(run_with(lengths), lstm, input, hx, grads)
    grads[0] = grads[0].masked_fill(padding, poison)
    dirty = results_and_gradients(
        run_with(lengths), lstm, input.masked_fill(padding, poison), hx, grads
    )
    assert_identical(dirty, clean)


def test_nothing_reads_memory_that_it_did_not_write(everywhere):
    lstm = make_lstm(5, 21, 2, direction="alternating", highway=False, device=everywhere)
    torch.use_deterministic_algorithms(True)  # It fills every new tensor with NaN.
    try:
        assert_matches_reference(lstm, *make_inputs(lstm, 4, 11), [4, 0, 1, 2, 3] * 2 + [4])
    finally:
        torch.use_deterministic_algorithms(False)


def test_nan_in_one_row_stays_in_that_row(everywhere):
    lstm = make_lstm(4, 40, device=everywhere)
    input, hx = make_inputs(lstm, 4, 3)
    with torch.no_grad():
        input[1, 1, 0] = torch.nan
    found = results_and_gradients(run_with(None), lstm, input, hx)
    assert found["output"][1:, 1].isnan().all()
    for name in "output", "c_n", "grad of input", "grad of h_0":
        assert found[name][:, ::2].isfinite().all(), name


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        np.array,
        torch.tensor,
        lambda values: list(np.array(values)),
        lambda values: list(torch.tensor(values)),
        lambda values: torch.tensor(values, dtype=torch.uint8),
        lambda values: [float(value) for value in values],
        lambda values: np.array(values, np.float32),
        lambda values: list(np.array(values, np.float16)),
        lambda values: torch.tensor(values, dtype=torch.float32, requires_grad=True),
        pytest.param(
            lambda values: torch.tensor(values).half().cuda(),
            marks=[pytest.mark.gpu, pytest.mark.sanitize],
        ),
        lambda values: torch.tensor(values).repeat_interleave(2)[::2],
        pytest.param(lambda values: torch.tensor(values).cuda(), marks=pytest.mark.gpu),
        pytest.param(lambda values: torch.tensor(values).int().cuda(), marks=pytest.mark.gpu),
    ],
)
def test_every_form_of_lengths_gives_the_same_result(device, form):
    lstm = make_lstm(4, 6, direction="backward", device=device)
    input, hx = make_inputs(lstm, 5, 3)
    assert_identical(
        results_and_gradients(run_with(form([2, 5, 0])), lstm, input, hx),
        results_and_gradients(run_with([2, 5, 0]), lstm, input, hx),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [6, -1, 2**32 + 1, 2.5])
def test_a_bad_length_on_the_gpu_is_asserted_there(bad):
    assert_device_refuses(
        f"""
        lengths = torch.tensor([2, {bad}], device="cuda")
        HighwayLSTM(4, 6, device="cuda")(torch.ones(5, 2, 4, device="cuda"), lengths=lengths)
        """,
        "lengths must be whole numbers",
    )


@pytest.mark.parametrize("lengths", [[2, 5, 3, 5], [5, 4, 4, 1]])
@pytest.mark.parametrize("batch_first", [False, True])
def test_packed_input_equals_padded_input_with_lengths(device, lengths, batch_first):
    options = {"direction": "bidirectional", "batch_first": batch_first}
    lstm = make_lstm(4, 6, 2, device=device, **options)
    input, hx = make_inputs(lstm, 5, 4)

    def run_packed(lstm, input, hx):
        packed = pack_padded_sequence(input, lengths, enforce_sorted=lengths[0] == 5)
        output, state = lstm(packed, hx)
        assert isinstance(output, PackedSequence)
        return pad_packed_sequence(output)[0], state

    actual = results_and_gradients(run_packed, lstm, input, hx)
    lstm.batch_first = False
    # The weights' gradients are sums over the tokens, which lie in another order.
    for name, expected in results_and_gradients(run_with(lengths), lstm, input, hx).items():
        assert_near(actual[name], expected, tolerance_for(lstm, input), name)


def test_batch_first_is_a_transposition(device):
    lstm = make_lstm(4, 6, 2, direction="alternating", device=device)
    input, hx = make_inputs(lstm, 5, 3)
    expected = results_and_gradients(run_with([2, 5, 3]), lstm, input, hx)

    def run_batch_first(lstm, input, hx):
        output, state = lstm(input.transpose(0, 1).contiguous(), hx, [2, 5, 3])
        return output.contiguous().transpose(0, 1), state

    lstm.batch_first = True
    assert_identical(results_and_gradients(run_batch_first, lstm, input, hx), expected)


@pytest.mark.parametrize("length", [None, 3, [3], torch.tensor(3)], ids=repr)
@pytest.mark.parametrize("batch_first", [False, True])
def test_unbatched_input_is_a_batch_of_one(device, length, batch_first):
    lstm = make_lstm(4, 6, 2, direction="bidirectional", device=device)
    input, (h_0, c_0) = make_inputs(lstm, 5, 1)
    output, state = lstm(input, (h_0, c_0), None if length is None else [3])
    lstm.batch_first = batch_first
    alone, alone_state = lstm(input[:, 0], (h_0[:, 0], c_0[:, 0]), length)
    for found, expected in zip((alone, *alone_state), (output, *state), strict=True):
        assert torch.equal(found, expected[:, 0])


@pytest.mark.parametrize("layout", [sliced, transposed, misaligned])
def test_any_layout_of_any_tensor_gives_the_same_result(everywhere, layout):
    lstm = make_lstm(8, 16, device=everywhere, dtype=torch.float16)
    input, hx = make_inputs(lstm, 5, 3)
    grads = [input.new_empty(5, 3, 16).normal_(), *map(torch.randn_like, hx)]
    expected = results_and_gradients(run_with(None), lstm, input, hx, grads)
    for parameter in lstm.parameters():
        parameter.data = layout(parameter.data)
    input, *hx = map(layout, (input, *hx))
    actual = results_and_gradients(run_with(None), lstm, input, hx, list(map(layout, grads)))
    assert_identical(actual, expected)


@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
@pytest.mark.parametrize("with_lengths", [False, True])
def test_no_tokens_pass_the_state_through(device, steps, batch, with_lengths):
    lstm = make_lstm(4, 6, 2, direction="bidirectional", recurrent_dropout=0.5, device=device)
    input, hx = make_inputs(lstm, steps, batch)
    grads = [input.new_empty(steps, batch, 12), *map(torch.randn_like, hx)]
    lengths = [0] * batch if with_lengths else None
    found = results_and_gradients(run_with(lengths), lstm, input, hx, grads)
    assert found["output"].shape == (steps, batch, 12)
    assert torch.equal(found["h_n"], hx[0]) and torch.equal(found["c_n"], hx[1])
    assert torch.equal(found["grad of h_0"], grads[1]) and torch.equal(
        found["grad of c_0"], grads[2]
    )
    assert not any(found[f"grad of {name}"].any() for name, _ in lstm.named_parameters())
