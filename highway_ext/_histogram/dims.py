"""Which dimensions hold samples, and the shape of the rows that are left."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._arguments import Checks, is_integer

Dim = int | Sequence[int] | None


def listed(check: Checks, dim: Any) -> list[int] | None:
    if dim is None:
        return None
    dims = [dim] if is_integer(dim) else dim
    if not isinstance(dims, (list, tuple, range)) or not all(is_integer(d) for d in dims):
        raise TypeError(check.complaint("dim", dim, "an integer, a tuple of integers or None"))
    return [int(d) for d in dims]


def from_right(dims: list[int] | None, rank: int) -> list[int] | None:
    """The same dimensions as negative numbers. One out of range is left for the operator."""
    return None if dims is None else [d - rank if 0 <= d < rank else d for d in dims]


def row_dims(tensor: Tensor, dims: list[int] | None) -> list[int]:
    samples = from_right(dims, tensor.dim())
    return [] if samples is None else [d for d in range(-tensor.dim(), 0) if d not in samples]


def row_shape(tensor: Tensor, dims: list[int] | None) -> list[int]:
    return [tensor.shape[d] for d in row_dims(tensor, dims)]


def sample_count(tensor: Tensor, dims: list[int] | None) -> int:
    rows, count = row_dims(tensor, dims), 1
    for d in range(-tensor.dim(), 0):
        count *= 1 if d in rows else tensor.shape[d]
    return count


def with_rows(x: Tensor, dims: list[int] | None, rows: Sequence[int]) -> Tensor:
    """Expands `x` where a reference has more rows. Rows that clash are left for the operator."""
    if dims is None:
        return x
    shape, own = list(x.shape), row_dims(x, dims)
    for d, size in zip(reversed(own), reversed(rows), strict=False):
        if shape[d] == 1:
            shape[d] = size
    extra = list(rows[: max(len(rows) - len(own), 0)])
    while extra and extra[0] == 1:
        extra.pop(0)
    return x if not extra and shape == list(x.shape) else x.expand(*extra, *shape)
