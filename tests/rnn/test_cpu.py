"""The CPU kernels on each instruction set, and on each way of sharing work among threads."""

import pytest
import torch

from .harness import assert_matches_reference, make_inputs, make_lstm, ragged


@pytest.mark.parametrize("name", ["baseline", "avx2", "avx512"])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("highway", [True, False])
@pytest.mark.parametrize(("hidden", "batch"), [(5, 2), (263, 3), (75, 70)])
def test_it_matches_the_reference(
    instructions, threads, name, count, dtype, highway, hidden, batch
):
    instructions(name)
    threads(count)
    options = {"direction": "bidirectional", "highway": highway, "recurrent_dropout": 0.25}
    lstm = make_lstm(6, hidden, dtype=dtype, **options)
    assert_matches_reference(lstm, *make_inputs(lstm, 5, batch), ragged(5, batch))
