"""HistogramLoss and HistogramMatching."""

import math

import torch
from torch import Tensor

from .._core.dlpack import Array
from ._dims import Dim
from ._functions import Reference
from ._holder import LAST_TWO, HoldsReference
from ._samples import both_masks


class HistogramLoss(HoldsReference):
    """The mean squared distance from `x` to a detached copy that is matched to the reference.

    This is the loss of Risser, Wilmot and Barnes (2017), for style transfer and texture synthesis.
    The arguments are those of `match_histograms`. Call it as `loss(x, mask=None)`. The mean is over
    the samples that take part, and the result is float32 or float64. A NaN in `x` makes it NaN,
    unless that sample is masked or `nodata` is NaN.

    Example:
        >>> loss = HistogramLoss(torch.tensor([[0.0, 10.0]]))
        >>> loss(torch.tensor([[12.0, 0.0]]))
        tensor(2.)
    """

    def __init__(
        self,
        reference: Reference,
        *,
        dim: Dim = LAST_TWO,
        bins: int | None = None,
        ties: str = "split",
        reference_mask: Array | None = None,
        nodata: float | None = None,
        empty: str = "error",
    ) -> None:
        super().__init__(
            reference, reference_mask, dim, bins=bins, ties=ties, nodata=nodata, empty=empty
        )

    def forward(self, x: Array, mask: Array | None = None) -> Tensor:
        x, mask = self._input(x, mask)
        if self.nodata is not None:
            mask = both_masks(_is_data(x, self.nodata), mask)
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        target = self._match(
            (wide if x.is_floating_point() else x).detach(), mask, dtype=wide.dtype
        )
        if mask is None:
            return (wide - target).square().sum() / max(target.numel(), 1)
        takes_part = mask.bool().expand_as(target)
        distance = torch.where(takes_part, wide - target, 0)
        return distance.square().sum() / takes_part.sum().clamp(min=1)


def _is_data(x: Tensor, nodata: float) -> Tensor:
    if math.isnan(nodata):
        return ~x.isnan()
    dtype = x.dtype if x.is_floating_point() else torch.float64
    return x != torch.tensor(nodata, dtype=dtype, device="cpu")


class HistogramMatching(HoldsReference):
    """`match_histograms` to a fixed reference, for augmentation. Call it as `match(x, mask=None)`.

    `dtype` is that of the result, as it is there.

    Example:
        >>> match = HistogramMatching(torch.tensor([[0.0, 10.0]]), strength=0.5)
        >>> match(torch.tensor([[4.0, 2.0]]))
        tensor([[7., 1.]])
    """

    _OPTIONS = (*HoldsReference._OPTIONS, "strength", "dtype")
    strength: float
    dtype: torch.dtype | None

    def __init__(
        self,
        reference: Reference,
        *,
        dim: Dim = LAST_TWO,
        bins: int | None = None,
        ties: str = "keep",
        reference_mask: Array | None = None,
        nodata: float | None = None,
        strength: float = 1.0,
        empty: str = "error",
        dtype: torch.dtype | None = None,
    ) -> None:
        options = {"bins": bins, "ties": ties, "nodata": nodata, "empty": empty}
        super().__init__(reference, reference_mask, dim, strength=strength, dtype=dtype, **options)

    def forward(self, x: Array, mask: Array | None = None) -> Tensor:
        x, mask = self._input(x, mask)
        return self._match(x, mask, nodata=self.nodata, strength=self.strength, dtype=self.dtype)
