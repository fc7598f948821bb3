"""Runs the two directions of a layer side by side, when one leaves half of the card idle."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core.loader import native
from . import _paths
from ._rows import Rows

Work = Callable[[], tuple[Any, ...]]

_FEWEST_STEPS = 32  # With fewer, forking and joining cost the host more than the card gains.
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def fit_side_by_side(input: Tensor, weight_hh: Tensor, rows: Rows, highway: bool) -> bool:
    # Bad arguments are left for the operator to refuse.
    if not (input.is_cuda and type(input) is Tensor and input.dtype in _DTYPES):
        return False
    hidden, batch = weight_hh.shape[-1], rows.count(input)
    if (rows.longest or len(input)) < _FEWEST_STEPS or not 0 < hidden * batch < 2**31:
        return False
    tf32 = native._lstm_allows_tf32()
    return _takes_half(input.device.index, input.dtype, hidden, batch, highway, tf32)


@functools.lru_cache(1024)
def _takes_half(
    device: int, dtype: torch.dtype, hidden: int, batch: int, highway: bool, _tf32: bool
) -> bool:
    with torch.cuda.device(device):
        plan, card = _paths.plan(hidden, batch, dtype, highway=highway), native._current_device()
    return plan.path.name != "stepwise" and 2 * plan.replicas * plan.blocks <= card.multiprocessors


@functools.lru_cache(64)
def _beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream.device, priority=stream.priority)


def side_by_side(like: Tensor, first: Work, second: Work) -> tuple[Any, ...]:
    """Runs the two in separate streams, and returns their results joined, in the current stream."""
    main = torch.cuda.current_stream(like.device)
    side = _beside(main)
    side.wait_stream(main)
    try:
        own = first()
        with torch.cuda.stream(side):
            others = second()
    finally:
        main.wait_stream(side)
    for tensor in others:
        if tensor is not None:
            tensor.record_stream(main)
    return *own, *others
