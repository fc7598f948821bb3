"""Gathers the ranges of the tensors that may become 8-bit."""

from typing import Any

import torch
from torch import Tensor

from ._layers import as_images
from ._rounding import Covariance

METHODS = ("minmax", "percentile")
# The share of a tensor's values, zeros aside, that method="percentile" keeps within range.
PERCENTILE = 99.999
_BINS = 1 << 15  # one for each bfloat16 magnitude


class Statistics:
    """The range and the mean of each channel of one tensor, over every batch."""

    def __init__(self, method: str, tokens: bool = False) -> None:
        self._tokens = tokens
        self._clips = method == "percentile"
        self._extremes: Tensor | None = None  # of -x and of x, [2, channels]
        self._magnitudes: Any = 0
        self._sums: Any = 0
        self.count = 0  # of the values in each channel
        self.covariances: dict[int, Covariance] = {}  # for some of its readers, by node

    def add(self, x: Tensor) -> None:
        if not x.numel():
            return
        x, others = as_images(x, self._tokens), [0, 2, 3]
        extremes = torch.stack([-x.amin(others), x.amax(others)]).float()
        self._extremes = extremes if self._extremes is None else self._extremes.maximum(extremes)
        if self._clips:
            # The bits of a float rise with its size, so they are bins that need no known range.
            bins = x.bfloat16().view(torch.int16).flatten() & (_BINS - 1)
            self._magnitudes += torch.bincount(bins, minlength=_BINS)
        for covariance in self.covariances.values():
            covariance.add(x)
        self._sums += x.sum(others, dtype=torch.float32).double()
        self.count += x.numel() // x.shape[1]

    def extremes(self) -> Tensor:
        """Returns how far each channel reaches below zero and above it, as [2, channels]."""
        assert self._extremes is not None
        extremes = self._extremes.clamp(min=0).abs()  # Nothing reaches -0.
        if self._clips and extremes.isfinite().all():
            running = self._magnitudes[1:].cumsum(0).double()
            last_bin = torch.searchsorted(running, running[-1] * (PERCENTILE / 100)) + 1
            extremes = extremes.minimum((last_bin + 1).short().view(torch.bfloat16))
        return extremes

    def channel_means(self) -> Tensor:
        means: Tensor = self._sums / self.count
        return means
