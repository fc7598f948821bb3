"""HistogramLoss and HistogramMatching."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import Checks
from .._dlpack import Array
from .._stored import FixedDtypes, require_version
from . import dims, operators
from .dims import Dim
from .functions import (
    REFERENCE,
    TIES,
    Reference,
    match_histograms,
    optional_bins,
    prepare_reference,
)
from .references import FORMAT_VERSION, Histogram, PreparedReference


class _HoldsReference(FixedDtypes):
    """Keeps a prepared reference in buffers, and matches to it."""

    table: Tensor
    summary: Tensor
    format: Tensor  # the stored format's version, and the table's form

    def __init__(
        self, reference: Reference, dim: Dim, bins: int | None, ties: str, mask: Array | None
    ) -> None:
        super().__init__()
        check = Checks(type(self).__name__)
        self.dim = dims.listed(check, dim)
        self.ties = check.choice("ties", ties, TIES)
        self.bins = optional_bins(check, bins)
        if isinstance(reference, (Histogram, PreparedReference)):
            if mask is not None:
                raise ValueError(
                    f"{check.caller}: reference_mask is given, but the reference is not a tensor"
                )
            prepared = reference._prepared() if isinstance(reference, Histogram) else reference
        else:
            reference = check.array("reference", reference, REFERENCE)
            self.dim = dims.from_right(self.dim, reference.dim())
            prepared = prepare_reference(reference, dim=self.dim, mask=mask, bins=bins)
        counts = (
            prepared._summary[..., 0] if prepared._form == operators.SORTED else prepared._table
        )
        if not counts.is_meta and not counts.any():
            raise ValueError(
                f"{check.caller}: every sample of reference is masked or NaN, "
                "but at least one must take part"
            )

        self.bins = self.bins or prepared._bins
        self._form = prepared._form
        # Copies, since loading a state dict writes into them.
        self.register_buffer("table", prepared._table.clone())
        self.register_buffer("summary", prepared._summary.clone())
        self.register_buffer(
            "format", torch.tensor([FORMAT_VERSION, self._form], device=self.table.device)
        )

    def _match(self, x: Array, mask: Array | None, **options: Any) -> Tensor:
        reference = PreparedReference._unchecked(
            _table=self.table, _summary=self.summary, _form=self._form, _bins=self.bins
        )
        return match_histograms(x, reference, dim=self.dim, ties=self.ties, mask=mask, **options)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Takes the stored reference whole, whatever its size and form."""
        if all(prefix + name in state for name in self._buffers):
            version, form = state[prefix + "format"].tolist()
            require_version(f"{type(self).__name__}'s reference", version, FORMAT_VERSION)
            self._form = form
            for name in "table", "summary":
                setattr(
                    self, name, torch.empty_like(state[prefix + name], device=self.table.device)
                )
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        rows = list(self.table.shape[:-1])
        return f"rows={rows}, dim={self.dim}, bins={self.bins}, ties={self.ties!r}"


class HistogramLoss(_HoldsReference):
    """The mean squared distance from `x` to a detached copy that is matched to the reference.

    This is the loss of Risser, Wilmot and Barnes (2017), for style transfer and texture synthesis.
    The arguments are those of `match_histograms`. Call it as `loss(x, mask=None)`. The mean is over
    the samples that take part, and the result is float32 or float64.

    Example:
        >>> loss = HistogramLoss(torch.tensor([[0.0, 10.0]]))
        >>> loss(torch.tensor([[12.0, 0.0]]))
        tensor(2.)
    """

    def __init__(
        self,
        reference: Reference,
        *,
        dim: Dim = (-2, -1),
        bins: int | None = None,
        ties: str = "split",
        reference_mask: Array | None = None,
    ) -> None:
        super().__init__(reference, dim, bins, ties, reference_mask)

    def forward(self, x: Array, mask: Array | None = None) -> Tensor:
        check = Checks("HistogramLoss")
        x, mask = check.array("x", x), check.optional_array("mask", mask)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        target = self._match(x.detach(), mask)
        takes_part = (~x.isnan() if mask is None else mask & ~x.isnan()).expand_as(target)
        distance = torch.where(takes_part, x - target, 0)
        return distance.square().sum() / takes_part.sum().clamp(min=1)


class HistogramMatching(_HoldsReference):
    """`match_histograms` to a fixed reference, for augmentation. Call it as `match(x, mask=None)`.

    Example:
        >>> match = HistogramMatching(torch.tensor([[0.0, 10.0]]), strength=0.5)
        >>> match(torch.tensor([[4.0, 2.0]]))
        tensor([[7., 1.]])
    """

    def __init__(
        self,
        reference: Reference,
        *,
        dim: Dim = (-2, -1),
        bins: int | None = None,
        ties: str = "keep",
        reference_mask: Array | None = None,
        strength: float = 1.0,
    ) -> None:
        super().__init__(reference, dim, bins, ties, reference_mask)
        self.strength = Checks("HistogramMatching").fraction("strength", strength)

    def forward(self, x: Array, mask: Array | None = None) -> Tensor:
        return self._match(x, mask, strength=self.strength)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, strength={self.strength}"
