"""Forces and reports the GPU kernel that a convolution takes. Only a CUDA build has these."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._core.loader import native

KERNELS = ("direct", "64x64", "128x64", "64x128")


@contextmanager
def force(kernel: str) -> Iterator[None]:
    """Makes every convolution in the process take this kernel, if it can run it."""
    native._conv_force_kernel(getattr(native._ConvKernel, kernel))
    try:
        yield
    finally:
        native._conv_force_kernel(None)


def last_taken() -> str | None:
    """Returns the kernel of the process's latest convolution."""
    kernel = native._conv_last_kernel()
    return None if kernel is None else kernel.name
