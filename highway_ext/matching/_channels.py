"""Lets `native.computeHistogram` and `native.matchHistogram` take other libraries' arrays.

The C++ functions take only tensors. Importing this module replaces them, in `native`, with wrappers
that first borrow a DLPack array as a tensor.
"""

import functools

from torch import Tensor

from .._core.dlpack import Array, borrow, is_array
from .._core.loader import native

_count_tensor, _match_tensors = native.computeHistogram, native.matchHistogram


def _as_tensor(label: str, value: Array, *, writable: bool = False) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not is_array(value):
        raise TypeError(
            f"{label}'s type is {type(value)}, but a Tensor or a DLPack array is expected"
        )
    return borrow(label, value, writable)


@functools.wraps(_count_tensor)
def _count(tensor: Array, bins: int = 256) -> Tensor:
    return _count_tensor(_as_tensor("computeHistogram: tensor", tensor), bins)


@functools.wraps(_match_tensors)
def _match(features: Array, histogram: Array) -> None:
    _match_tensors(
        _as_tensor("matchHistogram: features", features, writable=True),
        _as_tensor("matchHistogram: histogram", histogram),
    )


vars(native).update(computeHistogram=_count, matchHistogram=_match)
