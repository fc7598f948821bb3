"""Every operator counts past 2^31, up to its documented limit, and refuses what lies beyond."""

import os

import pytest
import torch

from ..rnn.harness import assert_near
from .calls import ROWS, assert_same, batch_with, call, draw, draw_expanded, every
from .memory import only_spare, require, vast
from .operators import OPERATORS

pytestmark = pytest.mark.xdist_group("large")
HUGE = 2**31


@pytest.fixture(autouse=True)
def give_memory_back():
    yield
    torch.cuda.empty_cache()


def require_time(device, is_quick):
    if device == "cpu" and not (is_quick or os.environ.get("HIGHWAY_EXT_SLOW_TESTS")):
        pytest.skip("slow on the CPU: set HIGHWAY_EXT_SLOW_TESTS=1")


@every()
def test_rows_may_lie_more_than_2_to_the_31_elements_apart(operator, device):
    tensors = draw(operator, device)
    expected, gap = call(operator, tensors), HUGE // (ROWS - 1) + 1
    room, start = vast(device, 4 * HUGE + 2**24), 0
    for key, tensor in tensors.items():
        dim = operator.arguments[key].batch_dim
        if dim is not None and tensor.itemsize <= 4:
            strides = list(tensor.select(dim, 0).contiguous().stride())
            strides.insert(dim, gap)
            view = room[start:].view(tensor.dtype).as_strided(tensor.shape, strides)
            tensors[key], start = view.copy_(tensor), start + 2**20
    assert_same(call(operator, tensors), expected)


@every(operator for operator in OPERATORS if not operator.why_not_huge)
def test_a_tensor_may_have_more_than_2_to_the_31_elements(operator, device):
    """Three rows hold samples, and the others zeros, which leave a total as it is."""
    require_time(device, operator.quick_on_cpu)
    require(device, 40e9 if device == "cuda" else 6e9 if operator.quick_on_cpu else 16e9)
    batch = batch_with(operator, HUGE) + 2
    rows = [0, batch // 2, batch - 1]
    few = draw(operator, device, len(rows), torch.float16)
    many = dict(few)
    for key, argument in operator.arguments.items():
        if argument.row_size:
            many[key] = few[key].new_zeros(argument.sizes(batch))
            for row, values in zip(rows, few[key].unbind(argument.batch_dim), strict=True):
                many[key].select(argument.batch_dim, row).copy_(values)
    results, expected = call(operator, many), call(operator, few)
    for name, result in results.items():
        is_total = result.shape[:1] != (batch,)
        found = result if is_total else torch.stack([result[row] for row in rows])
        assert_near(found, expected[name], operator.batch_error, name)


@every(operator for operator in OPERATORS if operator.most_rows)
def test_a_batch_past_the_limit_is_refused(operator, device):
    tensors = draw_expanded(operator, device, operator.most_rows + 1)
    spare = 2**28
    if operator.refuses_late:  # It has by then made an 8-bit copy.
        require_time(device, False)
        spare += tensors["x"].numel()
        require(device, spare)
    with pytest.raises(ValueError, match="at most"), only_spare(device, spare):
        call(operator, tensors)
