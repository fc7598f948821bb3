"""Sends small inputs to the GPU code for huge ones. Only a CUDA build has this."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._core.loader import native


@contextmanager
def force(*, cramped: bool) -> Iterator[None]:
    """If `cramped`, the kernels keep their tables in global memory, and most buckets overflow."""
    native._histogram_force(cramped)
    try:
        yield
    finally:
        native._histogram_force(False)
