"""histogram, prepare_reference and match_histograms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import ARRAY, Checks
from .._dlpack import Array, apart_from, is_array, write_into
from .._loader import require_support
from .._operators import is_tracked, untraced
from . import dims, operators
from .dims import Dim
from .references import Histogram, PreparedReference

Reference = Array | Histogram | PreparedReference
REFERENCE = "a DLPack array, a Tensor, a Histogram or a PreparedReference"

TIES = ("keep", "split")
# From this many samples on, an 8-bit row's 256 counts take less room than the row would, sorted.
_FEWEST_FOR_LEVELS = 512

_histogram_check = Checks("histogram")
_prepare_check = Checks("prepare_reference")
_match_check = Checks("match_histograms")


def _input(check: Checks, name: str, value: object, expected: str = ARRAY) -> Tensor:
    tensor = check.array(name, value, expected)
    require_support(f"{check.caller}: {name}", tensor)
    return tensor


def optional_bins(check: Checks, bins: int | None) -> int | None:
    return None if bins is None else check.count("bins", bins, operators.MAX_BINS)


def _form_for(reference: Tensor, sample_dims: list[int] | None, bins: int | None) -> int:
    if bins is not None:
        return operators.BINNED
    eight_bits = reference.dtype in (torch.uint8, torch.int8)
    if eight_bits and dims.sample_count(reference, sample_dims) >= _FEWEST_FOR_LEVELS:
        return operators.LEVELS
    return operators.SORTED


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
) -> Histogram:
    """Counts each row of `x` in equal bins, of which the last is closed.

    Args:
        x: the samples, as a tensor or any DLPack array. NaN is not counted.
        bins: how many.
        range: `(low, high)`; by default each row's own finite extremes. What lies outside is not
            counted.
        dim: the dimensions that hold samples; by default all. Every other position is a row.
        mask: bool, broadcast to `x`. True takes part.

    Example:
        >>> histogram(torch.tensor([1.0, 2.0, 3.0]), bins=4).counts
        tensor([1, 0, 1, 1])
    """
    check = _histogram_check
    limits = None if range is None else _limits(check, range)
    counts, summary = operators.count(
        _input(check, "x", x).detach(),
        check.optional_array("mask", mask),
        dims.listed(check, dim),
        check.count("bins", bins, operators.MAX_BINS),
        limits,
    )
    return Histogram._unchecked(counts=counts, low=summary[..., 0], high=summary[..., 1])


def prepare_reference(
    reference: Array, *, dim: Dim = None, mask: Array | None = None, bins: int | None = None
) -> PreparedReference:
    """Does a reference's share of `match_histograms` once, for many calls.

    `dim`, `mask` and `bins` mean what they do there. A reference prepared with `bins` has the input
    binned likewise, unless that call gives its own.

    Example:
        >>> prepared = prepare_reference(torch.tensor([[0.0, 10.0], [5.0, 6.0]]), dim=-1)
        >>> match_histograms(torch.tensor([[2.0, 1.0], [1.0, 2.0]]), prepared, dim=-1)
        tensor([[10.,  0.],
                [ 5.,  6.]])
    """
    check = _prepare_check
    reference = _input(check, "reference", reference).detach()
    sample_dims, bins = dims.listed(check, dim), optional_bins(check, bins)
    form = _form_for(reference, sample_dims, bins)
    mask = check.optional_array("mask", mask)
    table, summary = operators.prepare(reference, mask, sample_dims, form, bins)
    return PreparedReference._unchecked(_table=table, _summary=summary, _form=form, _bins=bins)


def match_histograms(
    x: Array,
    reference: Reference,
    *,
    dim: Dim = None,
    bins: int | None = None,
    ties: str = "keep",
    mask: Array | None = None,
    reference_mask: Array | None = None,
    nodata: float | None = None,
    strength: float = 1.0,
    out: Array | None = None,
) -> Tensor:
    """Gives each row of `x` the distribution of the reference's row, keeping its samples' order.

    The gradient passes straight through to `x`.

    Args:
        x: the samples. Here and below, any DLPack array can stand for a tensor.
        reference: a tensor, a `Histogram`, or the result of `prepare_reference`.
        dim: the dimensions of `x` that hold samples; by default all. Every other position is a row.
            A reference lines up from the right, and rows broadcast.
        bins: by default the result is exact. With a number, quantiles come from that many bins.
        ties: `"keep"` sends equal values to one value, as scikit-image does. `"split"` ranks them
            apart, so that the result takes the reference's distribution.
        mask, reference_mask: bool, broadcast to their tensor. True takes part.
        nodata: a value that takes no part, in `x` or in a reference tensor. Nor does NaN. Samples
            that take no part pass through unchanged.
        strength: from 0, which gives `x`, to 1.
        out: where to write the result, in any supported dtype. It may be `x`.

    Example:
        >>> match_histograms(torch.tensor([1.0, 2.0, 3.0, 4.0]), torch.tensor([0.0, 10.0]))
        tensor([ 0.,  0.,  5., 10.])
    """
    check = _match_check
    borrowed = not isinstance(x, Tensor)
    x = _input(check, "x", x)
    sample_dims, bins = dims.listed(check, dim), optional_bins(check, bins)
    reference_dims = dims.from_right(sample_dims, x.dim())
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
    else:
        borrowed = borrowed or not isinstance(reference, Tensor)
        table, summary = _input(check, "reference", reference, REFERENCE).detach(), None
        rows, form = dims.row_shape(table, reference_dims), _form_for(table, reference_dims, bins)
    expanded = dims.with_rows(x, sample_dims, rows)

    arguments = (
        expanded,
        table,
        summary,
        form,
        sample_dims if expanded is x else reference_dims,
        bins,
        check.choice("ties", ties, TIES) == "split",
        check.optional_array("mask", mask),
        check.optional_array("reference_mask", reference_mask),
        None if nodata is None else check.number("nodata", nodata),
        check.fraction("strength", strength),
    )
    if out is None:
        return operators.match(*arguments)
    if isinstance(out, Tensor) or not is_array(out):
        out = check.tensor("out", out, ARRAY)
        return (untraced(_match_borrowed) if borrowed else _match_into)(out, *arguments)
    return untraced(write_into)(
        f"{check.caller}: out", out, lambda tensor: _match_borrowed(tensor, *arguments)
    )


def _match_borrowed(out: Tensor, x: Tensor, table: Tensor, *others: Any) -> Tensor:
    x, table = apart_from(out, x, in_place=True), apart_from(out, table, in_place=False)
    return _match_into(out, x, table, *others)


def _match_into(out: Tensor, x: Tensor, *others: Any) -> Tensor:
    if is_tracked(x, out) and out.is_floating_point():
        # Autograd has to see the write, so the result is made apart and then copied.
        result = torch.empty_like(out)
        operators.match_out(x.detach(), *others, result)
        return out.copy_(operators.PassGradient.apply(x, result))
    operators.match_out(x.detach(), *others, out)
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)
    return out
