"""Which dimensions hold samples, and the shape of the rows that are left."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Checks, is_integer

Dim = int | Sequence[int] | None


def listed(check: Checks, dim: Any) -> list[int] | None:
    if dim is None:
        return None
    if type(dim) is int:  # These two are the usual forms, and the host's time matters.
        return [dim]
    if type(dim) in (tuple, list) and set(map(type, dim)) == {int}:
        return list(dim)
    dims = [dim] if is_integer(dim) else dim
    if not isinstance(dims, (list, tuple, range)) or not all(map(is_integer, dims)):
        raise TypeError(check.complaint("dim", dim, "an integer, a tuple of integers or None"))
    return [int(d) for d in dims]


def is_plainly_channels_last(shape: Sequence[Any]) -> bool:
    """Whether the last size is so much smaller than the two before it that it must be channels."""
    if len(shape) < 3:
        return False
    height, width, channels = shape[-3:]
    colours = (
        (channels <= 4)
        & (height > 4)
        & (width > 4)
        & (height > 2 * channels)
        & (width > 2 * channels)
    )
    bands = (channels <= 16) & (height > 8 * channels) & (width > 8 * channels)
    plainly = (channels > 0) & (colours | bands)
    if torch.compiler.is_exporting():  # To ask about a dynamic size would constrain it.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(plainly)
    return bool(plainly)


def from_right(dims: list[int] | None, rank: int) -> list[int] | None:
    """Returns the dimensions as negative numbers. The operator refuses one that is out of range."""
    return None if dims is None else [d - rank if 0 <= d < rank else d for d in dims]


def row_dims(rank: int, dims: list[int] | None) -> list[int]:
    return (
        []
        if dims is None
        else [d for d in range(-rank, 0) if d not in dims and d + rank not in dims]
    )


def row_shape(tensor: Tensor, dims: list[int] | None) -> list[int]:
    if dims is None:
        return []
    shape = tensor.shape
    return [shape[d] for d in row_dims(len(shape), dims)]


def sample_count(tensor: Tensor, dims: list[int] | None) -> int:
    rows, count = row_dims(tensor.dim(), dims), 1
    for d in range(-tensor.dim(), 0):
        count *= 1 if d in rows else tensor.shape[d]
    return count


def with_rows(x: Tensor, dims: list[int] | None, rows: Sequence[int]) -> Tensor:
    """Expands `x` where a reference has more rows. The operator refuses rows that clash."""
    if dims is None:
        return x
    given = x.shape
    # This many leading dimensions of `x` line up with none of the reference's rows.
    spare = len(given) - len(rows) - len(dims)
    if spare >= 0 and 1 not in given[spare:]:
        return x
    if spare >= 0 and dims == [-2, -1] and given[spare:-2] == tuple(rows):  # A batch of one image.
        return x
    shape, own = list(given), row_dims(len(given), dims)
    for d, size in zip(reversed(own), reversed(rows), strict=False):
        if shape[d] == 1:
            shape[d] = size
    extra = list(rows[: max(len(rows) - len(own), 0)])
    while extra and extra[0] == 1:
        extra.pop(0)
    return x if not extra and shape == list(given) else x.expand(*extra, *shape)
