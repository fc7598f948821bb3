"""histogram, prepare_reference and match_histograms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arguments import ARRAY, Checks
from .._core.dlpack import Array, apart_from, is_array, write_into
from .._core.operators import is_tracked, untraced
from . import _dims, _levels, _operators
from ._dims import Dim
from ._operators import Extras, Operands
from ._references import Histogram, PreparedReference
from ._samples import with_mask

Reference = Array | Histogram | PreparedReference
REFERENCE = "a DLPack array, a Tensor, a Histogram or a PreparedReference"

TIES = ("keep", "split")
EMPTY = ("error", "keep")

_histogram_check = Checks("histogram")
_prepare_check = Checks("prepare_reference")
_match_check = Checks("match_histograms")


def optional_bins(check: Checks, bins: int | None) -> int | None:
    return None if bins is None else check.count("bins", bins, _operators.MAX_BINS)


def optional_nodata(check: Checks, nodata: float | None) -> float | None:
    return None if nodata is None else check.number("nodata", nodata)


def _form_for(reference: Tensor, sample_dims: list[int] | None, bins: int | None) -> int:
    """For a table that lasts one call. The operator itself decides whether to count 16 bits."""
    if bins is not None:
        return _operators.BINNED
    if reference.itemsize == 1 and _dims.sample_count(reference, sample_dims) >= _levels.FEWEST[1]:
        return _operators.LEVELS
    return _operators.SORTED


def _form_to_keep(reference: Tensor, sample_dims: list[int] | None, bins: int | None) -> int:
    if bins is None and _levels.suit(reference.dtype, _dims.sample_count(reference, sample_dims)):
        return _operators.LEVELS
    return _form_for(reference, sample_dims, bins)


def _limits(check: Checks, given: Any) -> list[float]:
    pair = given
    if not isinstance(given, (tuple, list, np.ndarray)):
        pair = check.array("range", given) if is_array(given) else ()
    if getattr(pair, "ndim", 1) == 0 or len(pair) != 2:
        raise TypeError(check.complaint("range", given, "a pair of numbers (low, high)"))
    return [check.number("range's low", pair[0]), check.number("range's high", pair[1])]


def histogram(
    x: Array,
    bins: int = 256,
    *,
    range: Sequence[float] | Array | None = None,
    dim: Dim = None,
    mask: Array | None = None,
    nodata: float | None = None,
) -> Histogram:
    """Counts each row of `x` in equal bins. The last bin includes its upper edge.

    Args:
        x: the samples, as a tensor, any DLPack array or a `numpy.ma` array.
        bins: the number of bins, up to 2^24.
        range: `(low, high)`; by default each row's own finite extremes. What lies outside is not
            counted.
        dim: the dimensions that hold samples; by default all. Every other position is a row.
        mask: bool or uint8, broadcast to `x`. What is not zero takes part.
        nodata: a value that is not counted. Nor is NaN.

    Returns:
        A `Histogram` on the device of `x`, with int64 counts of shape `[*rows, bins]`.

    Example:
        >>> histogram(torch.tensor([1.0, 2.0, 3.0]), bins=4).counts
        tensor([1, 0, 1, 1])
    """
    check = _histogram_check
    limits = None if range is None else _limits(check, range)
    (x, mask), nodata = with_mask(check, "x", x, "mask", mask), optional_nodata(check, nodata)
    counts, summary = _operators.count(
        x.detach(),
        mask,
        _dims.listed(check, dim),
        check.count("bins", bins, _operators.MAX_BINS),
        limits,
        nodata,
    )
    return Histogram._unchecked(
        counts=counts,
        low=summary[..., 0],
        high=summary[..., 1],
        _dtype=x.dtype,
        _nodata=nodata,
        _trusted=mask is not None,
    )


def prepare_reference(
    reference: Array,
    *,
    dim: Dim = None,
    mask: Array | None = None,
    bins: int | None = None,
    nodata: float | None = None,
) -> PreparedReference:
    """Does a reference's share of `match_histograms` once, for many calls.

    Args:
        reference: the samples, as a tensor, any DLPack array or a `numpy.ma` array.
        dim: the dimensions that hold samples; by default all. Every other position is a row.
        mask: bool or uint8, broadcast to `reference`. What is not zero takes part.
        bins: by default the reference is exact. With a number, it keeps only that many counts,
            and each input is binned likewise unless its call gives `bins` too.
        nodata: a value that takes no part. Nor does NaN.

    Returns:
        A `PreparedReference`, to pass to `match_histograms` or to either module.

    Example:
        >>> prepared = prepare_reference(torch.tensor([[0.0, 10.0], [5.0, 6.0]]), dim=-1)
        >>> match_histograms(torch.tensor([[2.0, 1.0], [1.0, 2.0]]), prepared, dim=-1)
        tensor([[10.,  0.],
                [ 5.,  6.]])
    """
    check = _prepare_check
    reference, mask = with_mask(check, "reference", reference, "mask", mask)
    sample_dims, bins = _dims.listed(check, dim), optional_bins(check, bins)
    form, nodata = _form_to_keep(reference, sample_dims, bins), optional_nodata(check, nodata)
    table, summary = _operators.prepare(reference.detach(), mask, sample_dims, form, bins, nodata)
    return PreparedReference._unchecked(
        _table=table,
        _summary=summary,
        _form=form,
        _bins=bins,
        _dtype=reference.dtype,
        _nodata=nodata,
        _trusted=mask is not None,
    )


def match_histograms(
    x: Array,
    reference: Reference,
    *,
    source: Histogram | PreparedReference | None = None,
    dim: Dim = None,
    bins: int | None = None,
    ties: str = "keep",
    mask: Array | None = None,
    reference_mask: Array | None = None,
    nodata: float | None = None,
    strength: float | Array = 1.0,
    empty: str = "error",
    dtype: torch.dtype | None = None,
    out: Array | None = None,
) -> Tensor:
    """Gives each row of `x` the distribution of the reference's row, keeping its samples' order.

    The gradient passes straight through to `x`.

    Args:
        x: the samples. Here and below, any DLPack array can stand for a tensor. The mask of a
            `numpy.ma` array is honoured.
        reference: a tensor, a `Histogram`, or the result of `prepare_reference`.
        source: a `Histogram` or a prepared reference, from which each sample takes its quantile
            instead of from `x`. With that of a whole scene, `x` can be one tile of it.
        dim: the dimensions of `x` that hold samples; by default all. Every other position is a row.
            A reference lines up from the right, and rows broadcast.
        bins: by default the result is exact. With a number, quantiles come from that many bins.
        ties: `"keep"` sends equal values to one value, as scikit-image does. `"split"` ranks them
            apart, so that the result takes the reference's distribution.
        mask: bool or uint8, broadcast to `x`. What is not zero takes part.
        reference_mask: the same for a `reference` that is a tensor.
        nodata: a value that takes no part, in `x` or in the reference. Nor does NaN. Samples that
            take no part are left as they are, and no other comes out as `nodata`.
        strength: from 0, which gives `x`, to 1. A tensor has a value for each row, and broadcasts
            to the rows.
        empty: a row whose reference has no sample is an error. `"keep"` leaves it as it is.
        dtype: the result's; by default that of `x`. An integer one that would flatten the
            reference, as uint8 does values from 0 to 1, is an error.
        out: where to write the result, in any supported dtype. It may be `x`.

    Returns:
        A tensor of the shape of `x`, broadcast to the reference's rows. With `out`, it shares
        that memory.

    Example:
        >>> match_histograms(torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([0.0, 10.0]))
        tensor([ 0.,  0.,  5., 10.])
    """
    check = _match_check
    borrowed = out is not None and not all(
        given is None or isinstance(given, (Tensor, Histogram, PreparedReference))
        for given in (x, reference, mask, reference_mask)
    )
    if out is x and isinstance(x, np.ma.MaskedArray):
        out = x.data
    x, mask = with_mask(check, "x", x, "mask", mask)
    nodata = optional_nodata(check, nodata)
    sample_dims, bins = _dims.listed(check, dim), optional_bins(check, bins)
    if isinstance(reference, Histogram):
        reference = reference._prepared()
    if isinstance(reference, PreparedReference):
        if reference_mask is not None:
            raise ValueError(
                "match_histograms: reference_mask is given, but the reference is not a tensor. "
                "Give the mask to prepare_reference or histogram."
            )
        table, summary, form = reference._table, reference._summary, reference._form
        rows, bins = list(table.shape[:-1]), bins or reference._bins
        sample_dtype, screening = reference._dtype, reference._screening(nodata)
    else:
        table, reference_mask = with_mask(
            check, "reference", reference, "reference_mask", reference_mask, REFERENCE
        )
        table, summary = table.detach(), None
        sample_dtype, screening = table.dtype, _operators.SCREENED
        reference_dims = _dims.from_right(sample_dims, x.dim())
        rows, form = _dims.row_shape(table, reference_dims), _form_for(table, reference_dims, bins)
    expanded = _dims.with_rows(x, sample_dims, rows)

    dims = sample_dims if expanded is x else _dims.from_right(sample_dims, x.dim())
    split = check.choice("ties", ties, TIES) == "split"
    extras: tuple[Any, ...] = ()
    if source is not None or type(strength) is not float:
        strength, extras = _extras(strength, source, nodata)
    strength = check.fraction("strength", strength)
    keep_empty = check.choice("empty", empty, EMPTY) == "keep"
    operands = Operands(  # Keywords would add a microsecond to each call.
        table,
        summary,
        form,
        sample_dtype,
        screening,
        dims,
        bins,
        split,
        mask,
        reference_mask,
        nodata,
        strength,
        keep_empty,
    )
    dtype = None if dtype is None else check.dtype("dtype", dtype)
    if out is None:
        return _operators.match(expanded, operands, dtype, extras)
    if isinstance(out, Tensor) or not is_array(out):
        write = untraced(_match_borrowed) if borrowed else _match_into
        return write(check.tensor("out", out, ARRAY), expanded, operands, dtype, extras)
    return untraced(write_into)(
        f"{check.caller}: out",
        out,
        lambda own: _match_borrowed(own, expanded, operands, dtype, extras),
    )


def is_one_strength(strength: object) -> bool:
    """Whether it is no array, or a scalar that can be read without waiting for a GPU."""
    if isinstance(strength, Tensor):
        return strength.dim() == 0 and strength.is_cpu
    return not is_array(strength)


def _extras(strength: Any, source: object, nodata: float | None) -> tuple[Any, tuple[Any, ...]]:
    """Returns the strength that all rows share, and the operator's last arguments."""
    check, strengths = _match_check, None
    if not is_one_strength(strength):
        strength, strengths = 1.0, check.array("strength", strength)
        if strengths.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "match_histograms: strength requires a gradient, but it gets none. Detach it, or "
                "blend x and the result with torch.lerp."
            )
        strengths = strengths.detach()
    if source is None:
        return strength, () if strengths is None else Extras(strengths)
    if isinstance(source, Histogram):
        source = source._prepared()
    if not isinstance(source, PreparedReference):
        expected = "a Histogram or the result of prepare_reference"
        raise TypeError(check.complaint("source's type", type(source), expected))
    return strength, Extras(strengths, *source._values, source._screening(nodata))


def _match_borrowed(
    out: Tensor, x: Tensor, operands: Operands, dtype: torch.dtype | None, extras: tuple[Any, ...]
) -> Tensor:
    """For another library's arrays, whose overlap with `out` torch cannot see by itself."""
    apart = Operands._make(
        apart_from(out, each, in_place=False) if isinstance(each, Tensor) else each
        for each in operands
    )
    return _match_into(out, apart_from(out, x, in_place=True), apart, dtype, extras)


def _match_into(
    out: Tensor, x: Tensor, operands: Operands, dtype: torch.dtype | None, extras: tuple[Any, ...]
) -> Tensor:
    if dtype not in (None, out.dtype):
        raise TypeError(_match_check.complaint("dtype", dtype, f"out's {out.dtype}"))
    if is_tracked(x, out) and out.is_floating_point():
        # Autograd has to see the write, so the result is made apart and then copied.
        result = torch.empty_like(out)
        _operators.match_out(x.detach(), *operands, result, *extras)
        return out.copy_(_operators.PassGradient.apply(x, result))
    _operators.match_out(x.detach(), *operands, out, *extras)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out


def can_truncate(x: Tensor, reference: Tensor, dim: list[int] | None) -> bool:
    """Whether `match_truncating` takes these, and is the quicker way for them."""
    integers = x.dtype == reference.dtype and not x.is_floating_point()
    if not (x.is_cpu and integers and x.itemsize <= 2 and x.numel() > 0):
        return False
    return _dims.sample_count(x, dim) >= _levels.count(x.dtype) // 4


def match_truncating(
    x: Tensor,
    reference: Tensor,
    dim: list[int] | None,
    mask: Tensor | None,
    reference_mask: Tensor | None,
) -> Tensor:
    """Gives what a cast of the exact float64 result would, but never holds that result."""
    operands = Operands(
        reference=reference,
        summary=None,
        form=_form_for(reference, dim, None),
        sample_dtype=reference.dtype,
        screening=_operators.SCREENED,
        dim=dim,
        bins=None,
        split=False,
        mask=mask,
        reference_mask=reference_mask,
        nodata=None,
        strength=1.0,
        keep_empty=False,
    )
    out = torch.empty_like(x)
    _operators.match_out(x, *operands, out, *Extras(), True)
    return out
