"""Sends calls to code that they would not reach by themselves, for the tests."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._core.loader import native


@contextmanager
def force(*, cramped: bool) -> Iterator[None]:
    """If `cramped`, the kernels keep their tables in global memory, and most buckets overflow.

    That is the GPU's code for huge inputs, so only a CUDA build has this.
    """
    native._histogram_force(cramped)
    try:
        yield
    finally:
        native._histogram_force(False)
