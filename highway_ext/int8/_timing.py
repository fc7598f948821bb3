"""Keeps int8 layers from timing their tiles, where `cudnn.benchmark` would not repay it."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._core.loader import native


@contextmanager
def untimed() -> Iterator[None]:
    """It holds for the calling thread."""
    before = native._int8_suspend_timing(True)
    try:
        yield
    finally:
        native._int8_suspend_timing(before)
