"""Turns the sorted samples of a dtype of up to 16 bits into counts of its values.

The levels are those of csrc/histogram/levels.h: the dtype's values in rising order.
"""

import torch
from torch import Tensor

# From this many samples on, a row is prepared as counts: they are shorter than it is.
FEWEST = {1: 512, 2: 2**16}  # by the bytes in a sample
_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}


def suit(dtype: torch.dtype, samples: int) -> bool:
    """Whether rows of this length are better counted."""
    return dtype.itemsize in FEWEST and samples >= FEWEST[dtype.itemsize]


def count(dtype: torch.dtype) -> int:
    return 2 * _INFINITY[dtype] + 1 if dtype in _INFINITY else 256**dtype.itemsize


def _values(dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype not in _INFINITY:
        limits = torch.iinfo(dtype)
        return torch.arange(limits.min, limits.max + 1, dtype=torch.float32, device=device)
    bits = torch.arange(_INFINITY[dtype] + 1, dtype=torch.int16, device=device)
    positive = bits.view(dtype).float()
    return torch.cat([-positive[1:].flip(0), positive])


def from_sorted(table: Tensor, summary: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, rows = _values(dtype, table.device), table.shape[:-1]
    samples = table.nan_to_num(torch.inf, torch.inf, -torch.inf).contiguous()
    running = torch.searchsorted(samples, values.expand(*rows, -1).contiguous(), right=True)
    ends = torch.stack([values[0], values[-1]]).double()
    return running.double().minimum(summary[..., :1]), ends.repeat(*rows, 1)
