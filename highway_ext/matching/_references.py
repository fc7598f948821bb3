"""The two kinds of reference that are not plain tensors."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._core import migrations
from .._core.arguments import Checks
from .._core.dlpack import is_array
from .._core.loader import native
from .._core.stored import RestoredFromValues, require_version
from . import _formats, _operators, _tables
from ._tables import Table

_check = Checks("Histogram")


class _Stored(RestoredFromValues):
    """Pickles its attributes with a version, and checks them when they come back."""

    _dtype: torch.dtype  # of the samples that it was made from
    _nodata: float | None  # what was left out of those
    _trusted: bool  # whether any other nodata may have been left out too, as by a mask

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _formats.VERSION, **vars(self)}

    def _restore(self, state: dict[str, Any]) -> None:
        name = type(self).__name__
        with refusing_damage(name):
            state = migrations.matching_reference(state)
        require_version(name, state.get("version"), _formats.VERSION)
        vars(self).update({key: value for key, value in state.items() if key != "version"})
        with refusing_damage(name):
            check = Checks(name)
            check.dtype("its samples' dtype", self._dtype)
            check.flag("its trust", self._trusted)
            if self._nodata is not None:
                check.number("its nodata", self._nodata)
            self._verify(check)

    @abstractmethod
    def _verify(self, check: Checks) -> None:
        """Raises an error if the values are damaged. It waits for the GPU."""

    @classmethod
    def _unchecked(cls, **attributes: Any) -> Any:
        """Wraps an operator's results without a check, which would have to wait for the GPU."""
        made = object.__new__(cls)
        for name, value in attributes.items():
            setattr(made, name, value)
        return made

    def _moved(self, device: torch.device | str | int) -> Any:
        moved = {name: t.to(device) for name, t in vars(self).items() if isinstance(t, Tensor)}
        return self._unchecked(**vars(self) | moved)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, _Stored):
            return NotImplemented
        kind = Histogram if isinstance(self, Histogram) else PreparedReference
        if not isinstance(other, kind):
            expected = f"another {kind.__name__}"
            raise TypeError(Checks(kind.__name__).complaint("the right operand", other, expected))
        return kind._unchecked(
            **self._summed(f"{kind.__name__} + {kind.__name__}", other),
            _dtype=self._dtype,
            _nodata=self._nodata if self._nodata == other._nodata else None,
            _trusted=self._trusted and other._trusted,
        )

    def __radd__(self, other: Any) -> Any:
        """`sum` starts from 0."""
        return self if type(other) is int and other == 0 else NotImplemented

    @abstractmethod
    def _summed(self, caller: str, other: Any) -> dict[str, Any]:
        """Returns the attributes of the sum that only this kind has."""


@contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    """Reports a part of stored state that is missing, or of the wrong type, as damage."""
    try:
        yield
    except (AttributeError, IndexError, KeyError, TypeError) as error:
        raise ValueError(f"{name}: the stored state is damaged: {error!r}") from error


class Histogram(_Stored):
    """Counts in equal bins, for any number of rows, to use as a reference.

    The constructor checks the counts, so it waits for the GPU if they are there. So does `a + b`,
    which adds the counts of two that have the same rows and bins.

    Args:
        counts: [..., bins]. They may be fractional; none is negative, and each row has some.
        low: where each row's first bin starts. It broadcasts to the rows, and is kept as float64.
        high: where each row's last bin ends, likewise.

    Example:
        >>> flat = Histogram(torch.ones(4), 0, 1)
        >>> flat.bins, flat.high
        (4, tensor(1., dtype=torch.float64))
    """

    def __init__(self, counts: Any, low: Any, high: Any) -> None:
        counts = _real_tensor("counts", counts)
        if counts.dim() == 0 or not 1 <= counts.shape[-1] <= _operators.MAX_BINS:
            expected = f"[..., bins] with 1 to {_operators.MAX_BINS} bins"
            raise ValueError(_check.complaint("counts' shape", list(counts.shape), expected))
        self.counts = counts
        self.low, self.high = self._limit("low", low), self._limit("high", high)
        self._dtype, self._nodata, self._trusted = torch.float64, None, True
        self._verify(_check)
        if (empty := (counts == 0).all(-1)).any():
            place = empty.nonzero()[0].tolist() or ""
            raise ValueError(_check.complaint(f"the sum of counts{place}", 0.0, "a positive one"))

    def _verify(self, check: Checks) -> None:
        if not self.counts.is_meta:
            _operators.accumulate(self.counts.cpu(), self.low.cpu(), self.high.cpu())

    def _limit(self, name: str, value: Any) -> Tensor:
        limit, rows = _real_tensor(name, value).to(self.counts.device, torch.float64), self._rows
        try:
            return limit.expand(rows).clone()
        except RuntimeError:
            expected = f"one that broadcasts to the rows' {list(rows)}"
            raise ValueError(
                _check.complaint(f"{name}'s shape", list(limit.shape), expected)
            ) from None

    @property
    def _rows(self) -> torch.Size:
        return self.counts.shape[:-1]

    @property
    def bins(self) -> int:
        """The number of bins in each row."""
        return self.counts.shape[-1]

    def to(self, device: torch.device | str | int) -> "Histogram":
        """Moves the histogram to a device, and leaves this one as it is.

        Args:
            device: where the result lies.

        Returns:
            The same histogram on `device`.

        Example:
            >>> Histogram([1, 3], 0, 1).to("meta")
            Histogram(rows=[], bins=2, device='meta')
        """
        return self._moved(device)

    def _summed(self, caller: str, other: "Histogram") -> dict[str, Any]:
        ends = [torch.stack([each.low, each.high], -1) for each in (self, other)]
        compared: dict[str, list[object]] = {
            "rows": [list(self._rows), list(other._rows)],
            "samples of dtype": [self._dtype, other._dtype],
            "device": [self.counts.device, other.counts.device],
            "bins": [self.bins, other.bins],
        }
        for what, values in compared.items():
            _tables.require_same(caller, what, _tables.OPERANDS, values)
        _tables.require_same_edges(caller, *ends)
        # Narrow counts would overflow or round.
        fractional = self.counts.is_floating_point() or other.counts.is_floating_point()
        dtype = torch.float64 if fractional else torch.int64
        counts = self.counts.to(dtype) + other.counts.to(dtype)
        return {"counts": counts, "low": ends[0][..., 0], "high": ends[0][..., 1]}

    def _prepared(self) -> "PreparedReference":
        table, summary = _operators.accumulate(self.counts.detach(), self.low, self.high)
        return PreparedReference._unchecked(
            _table=table,
            _summary=summary,
            _form=_operators.BINNED,
            _bins=None,
            _dtype=self._dtype,
            _nodata=self._nodata,
            _trusted=self._trusted,
        )

    def __repr__(self) -> str:
        return (
            f"Histogram(rows={list(self._rows)}, bins={self.bins}, device='{self.counts.device}')"
        )


class PreparedReference(_Stored):
    """A reference that has been sorted or counted already. Only `prepare_reference` makes one.

    It can be stored with `torch.save`, and loaded with `weights_only=True`. `a + b` is the
    reference of both sets of samples together. It may wait for the GPU.

    Example:
        >>> prepare_reference(torch.rand(3, 8, 8), dim=(-2, -1), bins=16)
        PreparedReference(rows=[3], bins=16, device='cpu')
    """

    _table: Tensor
    _summary: Tensor
    _form: int
    _bins: int | None  # what the input is binned with, unless the caller says

    def __init__(self) -> None:
        raise TypeError("PreparedReference is made by highway_ext.prepare_reference")

    def to(self, device: torch.device | str | int) -> "PreparedReference":
        """Moves the reference to a device, and leaves this one as it is.

        Args:
            device: where the result lies.

        Returns:
            The same reference on `device`.

        Example:
            >>> prepare_reference(torch.rand(3, 8), dim=-1).to("meta")
            PreparedReference(rows=[3], bins=None, device='meta')
        """
        return self._moved(device)

    @property
    def _values(self) -> Table:
        return Table(self._table, self._summary, self._form, self._dtype)

    def _summed(self, caller: str, other: "PreparedReference") -> dict[str, Any]:
        table, summary, form, _ = _tables.add(caller, self._values, other._values)
        return {"_table": table, "_summary": summary, "_form": form, "_bins": self._bins}

    def _screening(self, nodata: float | None) -> int:
        if nodata is None or nodata == self._nodata:
            return _operators.SCREENED
        return _operators.TRUSTED if self._trusted else _operators.UNSCREENED

    def _verify(self, check: Checks, nodata: float | None = None) -> None:
        """Raises an error if the values are damaged, or if `nodata` is among the samples."""
        if check.integer("the reference's form", self._form) not in _operators.FORMS:
            raise ValueError(check.complaint("the reference's form", self._form, "0, 1 or 2"))
        if self._bins is not None:
            check.count("bins", self._bins, _operators.MAX_BINS)
        if not self._table.is_meta:
            native._histogram_check_reference(
                check.caller,
                self._table.detach(),
                self._summary.detach(),
                self._form,
                self._dtype,
                nodata,
                self._screening(nodata),
            )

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
