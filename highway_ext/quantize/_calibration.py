"""Gathers the ranges of the tensors that become 8-bit."""

from typing import Any

import torch
from torch import Tensor, fx

from ._plan import WEIGHTED, RegionPlan
from ._regions import Region
from ._watching import Watcher

METHODS = ("minmax", "percentile")
# The share of a tensor's values, zeros aside, that method="percentile" keeps within range.
PERCENTILE = 99.999
_BINS = 1 << 15  # one for each bfloat16 magnitude


class Statistics:
    """The range and the channel means of one tensor, over every batch."""

    def __init__(self, clips: bool) -> None:
        self._clips = clips
        self._extremes: Tensor | None = None  # of -x and of x
        self._magnitudes: Any = 0
        self._sums: Any = 0
        self._count = 0

    def add(self, x: Tensor, wants_mean: bool) -> None:
        low, high = torch.aminmax(x)
        extremes = torch.stack([-low, high])
        self._extremes = extremes if self._extremes is None else self._extremes.maximum(extremes)
        if self._clips:
            # The bits of a float rise with its size, so they are bins that need no known range.
            bins = x.bfloat16().view(torch.int16).flatten() & (_BINS - 1)
            self._magnitudes += torch.bincount(bins, minlength=_BINS)
        if wants_mean:
            self._sums += x.sum([0, *range(2, x.dim())], dtype=torch.float32).double()
            self._count += x.numel() // x.shape[1]

    def range(self) -> tuple[float, float]:
        assert self._extremes is not None
        extremes = self._extremes.float().clamp(min=0)
        if self._clips and extremes.isfinite().all():
            running = self._magnitudes[1:].cumsum(0).double()
            last_bin = torch.searchsorted(running, running[-1] * (PERCENTILE / 100)) + 1
            extremes = extremes.minimum((last_bin + 1).short().view(torch.bfloat16))
        below, above = extremes.tolist()
        return -below, above

    def channel_means(self) -> Tensor:
        means: Tensor = self._sums / self._count
        return means


class Calibration(Watcher):
    """Gathers the statistics of each tensor in a region that becomes 8-bit."""

    def __init__(self, region: Region, plan: RegionPlan, method: str) -> None:
        super().__init__(region)
        self.plan = plan
        wanted = {number for step in plan.steps for number in step.byte_inputs}
        wanted |= plan.byte_outputs()
        self.statistics = {number: Statistics(method == "percentile") for number in wanted}
        self._averaged = {step.inputs[0] for step in plan.steps if step.kind in WEIGHTED}

    def run_node(self, n: fx.Node) -> Any:
        result, number = super().run_node(n), self.region.numbers[n]
        if number in self.statistics and result.numel() > 0:
            self.statistics[number].add(result, number in self._averaged)
        return result
