"""Turns the sorted samples of a dtype of up to 16 bits into counts of its values, and back.

The levels are those of csrc/histogram/levels.h: the dtype's values in rising order.
"""

import torch
from torch import Tensor

# From this many samples on, a row is prepared as counts: they are shorter than it is.
FEWEST = {1: 512, 2: 2**16}  # by the bytes in a sample
_PLACES = 2**18  # in a row, that are filled at a time
_INFINITY = {torch.float16: 0x7C00, torch.bfloat16: 0x7F80}


def suit(dtype: torch.dtype, samples: int, *, on_cpu: bool) -> bool:
    """Whether rows of this length are better counted. A GPU's kernels read no floating levels."""
    readable = on_cpu or not dtype.is_floating_point
    return dtype.itemsize in FEWEST and readable and samples >= FEWEST[dtype.itemsize]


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


def to_sorted(running: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """It waits for the GPU, to learn the length of the longest row."""
    totals, device = running[..., -1:], running.device
    length = 1 if running.is_meta or not totals.numel() else max(int(totals.max()), 1)
    # A place past the row's samples finds the entry after the last level.
    values = torch.nn.functional.pad(_values(dtype, device), (0, 1), value=torch.nan)
    samples, running = values.new_empty([*running.shape[:-1], length]), running.contiguous()
    for start in range(0, length, _PLACES):
        end = min(start + _PLACES, length)
        places = torch.arange(start, end, dtype=torch.float64, device=device).repeat(totals.shape)
        samples[..., start:end] = values[torch.searchsorted(running, places, right=True)]
    return samples, torch.cat([totals, torch.zeros_like(totals)], -1)
