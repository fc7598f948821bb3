"""The two kinds of reference that are not plain tensors."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import Checks
from .._dlpack import is_array
from .._stored import require_version
from . import operators

FORMAT_VERSION = 1
_check = Checks("Histogram")


class _Stored:
    """Pickles its attributes with a version."""

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **vars(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_version(type(self).__name__, state.get("version"), FORMAT_VERSION)
        vars(self).update({name: value for name, value in state.items() if name != "version"})

    @classmethod
    def _unchecked(cls, **attributes: Any) -> Any:
        """For what an operator has made, which a check would have to wait for."""
        made = object.__new__(cls)
        for name, value in attributes.items():
            setattr(made, name, value)
        return made


class Histogram(_Stored):
    """Counts in equal bins, for any number of rows. The constructor checks them, and so waits.

    Args:
        counts: [..., bins]. They may be fractional; none is negative, and each row has some.
        low, high: where each row's first bin starts and its last ends. They broadcast to the rows,
            and are kept as float64 tensors.

    Example:
        >>> flat = Histogram(torch.ones(4), 0, 1)
        >>> flat.bins, flat.high
        (4, tensor(1., dtype=torch.float64))
    """

    __module__ = "highway_ext"

    def __init__(self, counts: Any, low: Any, high: Any) -> None:
        counts = _real_tensor("counts", counts)
        if counts.dim() == 0 or not 1 <= counts.shape[-1] <= operators.MAX_BINS:
            expected = f"[..., bins] with 1 to {operators.MAX_BINS} bins"
            raise ValueError(_check.complaint("counts' shape", list(counts.shape), expected))
        self.counts = counts
        self.low, self.high = self._limit("low", low), self._limit("high", high)

        values = counts.double()
        _refuse(
            "counts", counts, ~(values.isfinite() & (values >= 0)), "a finite count, at least 0"
        )
        _refuse("the sum of counts", values.sum(-1), (values == 0).all(-1), "a positive one")
        _refuse("high", self.high, self.high < self.low, "a value that is at least low")

    def _limit(self, name: str, value: Any) -> Tensor:
        limit, rows = _real_tensor(name, value).to(self.counts.device, torch.float64), self._rows
        try:
            limit = limit.expand(rows).clone()
        except RuntimeError:
            expected = f"one that broadcasts to the rows' {list(rows)}"
            raise ValueError(
                _check.complaint(f"{name}'s shape", list(limit.shape), expected)
            ) from None
        _refuse(name, limit, ~limit.isfinite(), "a finite value")
        return limit

    @property
    def _rows(self) -> torch.Size:
        return self.counts.shape[:-1]

    @property
    def bins(self) -> int:
        return self.counts.shape[-1]

    def to(self, device: torch.device | str | int) -> "Histogram":
        """The same histogram on another device."""
        return self._unchecked(**{name: value.to(device) for name, value in vars(self).items()})

    def _prepared(self) -> "PreparedReference":
        return PreparedReference._unchecked(
            _table=operators.accumulate(self.counts),
            _summary=torch.stack([self.low, self.high], dim=-1),
            _form=operators.BINNED,
            _bins=None,
        )

    def __repr__(self) -> str:
        return (
            f"Histogram(rows={list(self._rows)}, bins={self.bins}, device='{self.counts.device}')"
        )


class PreparedReference(_Stored):
    """What `prepare_reference` returns: a reference whose own share of the work is done."""

    __module__ = "highway_ext"

    _table: Tensor
    _summary: Tensor
    _form: int
    _bins: int | None  # what the input is binned with, unless the caller says

    def __init__(self) -> None:
        raise TypeError("PreparedReference is made by highway_ext.prepare_reference")

    def to(self, device: torch.device | str | int) -> "PreparedReference":
        """The same reference on another device."""
        moved = {"_table": self._table.to(device), "_summary": self._summary.to(device)}
        return self._unchecked(**vars(self) | moved)

    def __repr__(self) -> str:
        rows, device = list(self._table.shape[:-1]), self._table.device
        return f"PreparedReference(rows={rows}, bins={self._bins}, device='{device}')"


torch.serialization.add_safe_globals([Histogram, PreparedReference])


def _real_tensor(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor) and is_array(value):
        # A copy, since the histogram outlives the call.
        value = _check.array(name, value)
        value = value.to(torch.float64 if value.is_floating_point() else value.dtype, copy=True)
    elif not isinstance(value, Tensor):
        try:
            floats = torch.tensor(value).is_floating_point()
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(_check.complaint(name, value, "a tensor, or numbers")) from None
        value = torch.tensor(value, dtype=torch.float64 if floats else None)
    if _check.tensor(name, value).is_complex():
        raise TypeError(_check.complaint(f"{name}'s dtype", value.dtype, "a real one"))
    return value.detach()


def _refuse(name: str, values: Tensor, wrong: Tensor, expected: str) -> None:
    if wrong.any():
        index = wrong.nonzero()[0].tolist()
        place = f"{name}{index}" if index else name
        raise ValueError(_check.complaint(place, values[tuple(index)].item(), expected))
