"""HistogramLoss and HistogramMatching."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.arguments import Checks
from .._core.dlpack import Array
from .._core.loader import native
from . import _dims, _operators
from ._dims import Dim
from ._functions import EMPTY, TIES, Reference, match_histograms, optional_bins
from ._holder import LAST_TWO, HoldsReference
from ._samples import both_masks

_loss_check = Checks("HistogramLoss")


class HistogramLoss(HoldsReference):
    """The mean squared distance from `x` to a detached copy that is matched to the reference.

    This is the loss of Risser, Wilmot and Barnes (2017), for style transfer and texture synthesis.
    Call it as `loss(x, mask=None)`. It returns a float32 or float64 scalar: the mean over the
    samples that take part. A NaN in `x` makes it NaN, unless that sample is masked or `nodata` is
    NaN.

    Args:
        reference: a tensor, a `Histogram`, or the result of `prepare_reference`. The module keeps
            it in buffers, and a state dict holds it along with the options.
        dim: the dimensions that hold samples. The default suits `[..., channels, height, width]`.
        bins: by default the match is exact. With a number, quantiles come from that many bins.
        ties: `"keep"` sends equal values to one value, and `"split"` ranks them apart.
        reference_mask: bool or uint8, broadcast to `reference`. What is not zero takes part.
        nodata: a value that takes no part, in the input or in the reference.
        empty: a row whose reference has no sample is an error. `"keep"` leaves it as it is.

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
        options = {"bins": bins, "ties": ties, "nodata": nodata, "empty": empty}
        super().__init__([(reference, reference_mask)], False, dim, **options)

    def forward(self, x: Array, mask: Array | None = None) -> Tensor:
        x, mask = self._input(x, mask)
        if self.nodata is not None:
            mask = both_masks(_is_data(x, self.nodata), mask)
        wide = x if x.dtype in (torch.float32, torch.float64) else x.float()
        samples, dtype = (wide, None) if x.is_floating_point() else (x, wide.dtype)
        target = self._target(samples, mask, dtype)
        if mask is None:
            return _distance(wide if wide.shape == target.shape else wide.expand_as(target), target)
        takes_part = mask.bool().expand_as(target)
        distance = torch.where(takes_part, wide - target, 0)
        return distance.square().sum() / takes_part.sum().clamp(min=1)

    def _target(self, x: Tensor, mask: Tensor | None, dtype: torch.dtype | None) -> Tensor:
        """Calls the operator itself, since a small layer's time is that of the host."""
        check = _loss_check
        table, summary, form, sample_dtype = self._table(x)
        dims = _dims.listed(check, self.dim)
        expanded = _dims.with_rows(x, dims, table.shape[:-1])
        operands = _operators.Operands(
            table,
            summary,
            form,
            sample_dtype,
            _operators.SCREENED,
            dims if expanded is x else _dims.from_right(dims, x.dim()),
            optional_bins(check, self.bins),
            check.choice("ties", self.ties, TIES) == "split",
            mask,
            None,
            None,
            1.0,
            check.choice("empty", self.empty, EMPTY) == "keep",
        )
        return _operators.match(expanded.detach(), operands, dtype, ())


def _distance(x: Tensor, target: Tensor) -> Tensor:
    if target.numel() == 0:
        return F.mse_loss(x, target, reduction="sum")
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function_unary(x):
        return F.mse_loss(x, target)
    return native._histogram_distance(x, target)


def _is_data(x: Tensor, nodata: float) -> Tensor:
    if math.isnan(nodata):
        return ~x.isnan()
    dtype = x.dtype if x.is_floating_point() else torch.float64
    return x != torch.tensor(nodata, dtype=dtype, device="cpu")


class HistogramMatching(HoldsReference):
    """Applies `match_histograms` with a fixed reference, as for augmentation.

    Call it as `match(x, mask=None)`. It returns the matched tensor, in the shape of `x`.

    Args:
        reference: a tensor, a `Histogram`, or the result of `prepare_reference`; or a list of
            those, from which each call draws one for each image. The module keeps it in buffers,
            and a state dict holds it along with the options.
        dim: the dimensions that hold samples. The default suits `[..., channels, height, width]`.
        bins: by default the match is exact. With a number, quantiles come from that many bins.
        ties: `"keep"` sends equal values to one value, and `"split"` ranks them apart.
        reference_mask: bool or uint8, broadcast to `reference`. What is not zero takes part. A list
            of references takes one mask for all, or a list with a mask or None for each.
        nodata: a value that takes no part, in the input or in the reference.
        strength: from 0, which gives the input, to 1. A tensor has a value for each row.
        empty: a row whose reference has no sample is an error. `"keep"` leaves it as it is.
        dtype: the result's; by default the input's.

    Example:
        >>> match = HistogramMatching(torch.tensor([[0.0, 10.0]]), strength=0.5)
        >>> match(torch.tensor([[4.0, 2.0]]))
        tensor([[7., 1.]])
    """

    _OPTIONS = (*HoldsReference._OPTIONS, "strength", "dtype")
    strength: float | list[Any]
    dtype: torch.dtype | None

    def __init__(
        self,
        reference: Reference | Sequence[Reference],
        *,
        dim: Dim = LAST_TWO,
        bins: int | None = None,
        ties: str = "keep",
        reference_mask: Array | Sequence[Array | None] | None = None,
        nodata: float | None = None,
        strength: float | Array = 1.0,
        empty: str = "error",
        dtype: torch.dtype | None = None,
    ) -> None:
        options = {"bins": bins, "ties": ties, "nodata": nodata, "empty": empty}
        is_list = isinstance(reference, (list, tuple))
        alone: list[tuple[Any, Any]] = [(reference, reference_mask)]
        pairs = _with_masks(reference, reference_mask) if is_list else alone
        super().__init__(pairs, is_list, dim, strength=strength, dtype=dtype, **options)

    def forward(self, x: Array, mask: Array | None = None) -> Tensor:
        x, mask = self._input(x, mask)
        strength: Any = self.strength
        if isinstance(strength, list):
            strength = torch.tensor(strength, dtype=torch.float64, device="cpu")
        return match_histograms(
            x,
            self._reference(*self._table(x)),
            dim=self.dim,
            ties=self.ties,
            mask=mask,
            nodata=self.nodata,
            strength=strength,
            empty=self.empty,
            dtype=self.dtype,
        )


def _with_masks(references: Any, masks: Any) -> list[tuple[Any, Any]]:
    check = Checks("HistogramMatching")
    if not references:
        raise ValueError(check.complaint("reference", references, "at least one reference"))
    if not isinstance(masks, (list, tuple)):
        masks = [masks] * len(references)
    if len(masks) != len(references):
        expected = f"one for each of the {len(references)} references"
        raise ValueError(check.complaint("reference_mask's length", len(masks), expected))
    return list(zip(references, masks, strict=True))
