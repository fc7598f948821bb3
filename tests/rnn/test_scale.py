"""Buffers whose offsets do not fit in 32 bits."""

import pytest
import torch

from ..cuda import require_memory
from .harness import assert_near, make_lstm, tolerance


@pytest.mark.xdist_group("large")
def test_gates_of_more_than_four_billion_elements(gpu_path):
    require_memory(30e9)
    steps, batch, hidden = 700, 4096, 256
    assert steps * batch * 6 * hidden > 2**32
    lstm = make_lstm(8, hidden, device="cuda", dtype=torch.float16)
    input = torch.randn(steps, batch, 8, device="cuda", dtype=torch.float16)

    def last_rows(input):
        output, _ = lstm(input.requires_grad_())
        (grad,) = torch.autograd.grad(output[:, -3:].sum(), input)
        return output[:, -3:].detach().clone(), grad[:, -3:].clone()

    alone = last_rows(input[:, -3:].clone())
    for found, expected in zip(last_rows(input), alone, strict=True):
        assert_near(found, expected, tolerance(torch.float16, "cuda", steps, 6 * hidden))
    torch.cuda.empty_cache()
