"""The CPU kernels on each instruction set, and on each way of sharing work among threads."""

import pytest
import torch

from highway_ext import native

from .harness import assert_matches_reference, make_inputs, make_lstm, ragged


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request):
    if not native._lstm_force_instruction_set(request.param):
        pytest.skip(f"this processor has no {request.param}")
    yield request.param
    native._lstm_force_instruction_set(None)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("highway", [True, False])
@pytest.mark.parametrize(("hidden", "batch"), [(5, 2), (263, 3), (75, 70)])
def test_it_matches_the_reference(instruction_set, threads, dtype, highway, hidden, batch):
    options = {"direction": "bidirectional", "highway": highway, "recurrent_dropout": 0.25}
    lstm = make_lstm(6, hidden, dtype=dtype, **options)
    assert_matches_reference(lstm, *make_inputs(lstm, 5, batch), ragged(5, batch))
    assert native._lstm_instruction_set() == instruction_set
