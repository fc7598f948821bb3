"""Forces and reports the GPU kernel that a convolution takes. Only a CUDA build has these."""

from collections.abc import Iterator
from contextlib import contextmanager

from .._core.loader import native

TIERS = ("basic", "ampere", "hopper")


def best_tier() -> str:
    """Returns the highest tier of kernels that the current card can run."""
    return native._current_device().tier.name


@contextmanager
def force(tier: str, *, columns: int | None = None, cramped: bool = False) -> Iterator[None]:
    """Makes every card in the process act as one of this tier, or raises NotImplementedError.

    `columns` is the Hopper kernel's tile width. A `cramped` card has two multiprocessors and copies
    its input in the smallest slabs, so that a small layer takes the loops of a large one.
    """
    best = best_tier()
    if TIERS.index(tier) > TIERS.index(best):
        raise NotImplementedError(f"this card's best tier is {best}, not {tier}")
    native._int8_force(getattr(native._Tier, tier), columns, cramped)
    try:
        yield
    finally:
        native._int8_force(native._Tier.hopper, None, False)


def last_taken() -> tuple[str, str] | None:
    """Returns the kind (dense, stem or depthwise) and the tier of the latest convolution."""
    kernel = native._int8_last_kernel()
    return None if kernel is None else (kernel.kind.name, kernel.tier.name)
