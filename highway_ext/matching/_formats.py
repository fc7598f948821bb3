"""A module's `format` buffer: the stored version, the table's layout, and its samples' dtype.

The layout is the table's form, plus three if it holds a list of references. Zeros follow those
three numbers, so that the buffer's length tells the last two as well. A call can then follow
buffers that were swapped, as by `functional_call`, without waiting for the GPU.
"""

import torch
from torch import Tensor

from .._core import migrations
from .._core.stored import require_version
from ._operators import DTYPES, FORMS

VERSION = 3
_NUMBERS = 3


def encode(form: int, dtype: torch.dtype, device: torch.device, is_list: bool = False) -> Tensor:
    layout = form + len(FORMS) * is_list
    numbers = [VERSION, layout, DTYPES.index(dtype)]
    return torch.tensor(numbers + [0] * (layout * len(DTYPES) + DTYPES.index(dtype)), device=device)


def decodable(table: Tensor, summary: Tensor, format: Tensor) -> Tensor:
    """Returns a `format` that `decode` understands. `functional_call` may bring an old one."""
    return migrations.matching_format(table, summary, format, encode)


def current(table: Tensor, summary: Tensor, format: Tensor) -> Tensor:
    """Returns `format` in today's version. It waits for the GPU."""
    return migrations.matching_version(decodable(table, summary, format))


def decode(format: Tensor) -> tuple[int, torch.dtype, bool]:
    """Returns the form, the dtype, and whether there is a list."""
    zeros = format.shape[0] - _NUMBERS
    layout = zeros // len(DTYPES)
    return layout % len(FORMS), DTYPES[zeros % len(DTYPES)], layout >= len(FORMS)


def verify(caller: str, format: Tensor) -> None:
    numbers = format.tolist()
    require_version(f"{caller}'s reference", numbers[0], VERSION)
    form, dtype, is_list = decode(format)
    expected = encode(form, dtype, format.device, is_list)
    if format.dtype != torch.int64 or numbers != expected.tolist():
        raise ValueError(f"{caller}: format is damaged: it is {format!r}")
