"""A module's `format` buffer: the stored version, the table's form, and its samples' dtype.

Zeros follow those three, so that the buffer's length tells the last two as well. A call can then
follow buffers that were swapped, as by `functional_call`, without waiting for the GPU.
"""

import torch
from torch import Tensor

from .._core import migrations
from .._core.stored import require_version
from ._operators import DTYPES

VERSION = 2
_NUMBERS = 3


def encode(form: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    numbers = [VERSION, form, DTYPES.index(dtype)]
    return torch.tensor(numbers + [0] * (form * len(DTYPES) + DTYPES.index(dtype)), device=device)


def current(table: Tensor, summary: Tensor, format: Tensor) -> Tensor:
    """Returns `format` in today's version. A state dict or `functional_call` may bring another."""
    return migrations.matching_format(table, summary, format, encode)


def decode(format: Tensor) -> tuple[int, torch.dtype]:
    zeros = format.shape[0] - _NUMBERS
    return zeros // len(DTYPES), DTYPES[zeros % len(DTYPES)]


def verify(caller: str, format: Tensor) -> None:
    numbers = format.tolist()
    require_version(f"{caller}'s reference", numbers[0], VERSION)
    if format.dtype != torch.int64 or numbers != encode(*decode(format), format.device).tolist():
        raise ValueError(f"{caller}: format is damaged: it is {format!r}")
