"""Forces and reports the GPU kernel that a convolution takes. Only a CUDA build has these."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._core.loader import native

# The basic tier has the first two: Pascal's kernels use dp4a, and Turing's its tensor cores.
GENERATIONS = ("pascal", "turing", "ampere", "hopper")


def generations() -> tuple[str, ...]:
    """Returns those whose kernels the current card can run."""
    return GENERATIONS[: int(native._int8_best_generation()) + 1]


def tiles() -> list[Any]:
    """Describes the dense kernels' tiles. Elsewhere, a tile is an index in this list."""
    return native._int8_tiles()


def candidates(
    generation: str,
    layer: tuple[int, ...],
    *,
    residual: bool = False,
    curved: bool = False,
    device: Any = None,
) -> list[Any]:
    """Returns the tiles that could run a square layer, with the one that the rates choose first.

    `layer` has the batch, inputs, size, outputs, filter and stride. The card is the current one, or
    a `native._Device`.
    """
    own = getattr(native._Int8Generation, generation)
    return native._int8_candidates(
        device or native._current_device(), own, *layer, residual, curved
    )


@contextmanager
def force(generation: str, *, tile: int | None = None, cramped: bool = False) -> Iterator[None]:
    """Makes every card act as one of this generation, or raises NotImplementedError.

    A dense layer takes `tile` if it can. A `cramped` card has two multiprocessors and copies its
    input in the smallest slabs, so that a small layer takes the loops of a large one.
    """
    if generation not in generations():
        raise NotImplementedError(f"this card runs {generations()}, but not {generation!r}")
    native._int8_force(getattr(native._Int8Generation, generation), tile, cramped)
    try:
        yield
    finally:
        native._int8_force(native._Int8Generation.hopper, None, False)


def last_taken() -> tuple[str, str] | None:
    """Returns the kind (dense, stem or depthwise) and the generation of the latest convolution."""
    kernel = native._int8_last_kernel()
    return None if kernel is None else (kernel.kind.name, kernel.generation.name)


def last_tile() -> int:
    """Returns the tile of the latest convolution, which was a dense one."""
    return native._int8_last_kernel().tile


def take_timings() -> list[dict[int, float]]:
    """Returns each tile's microseconds for every shape that was timed, and forgets those shapes."""
    return native._int8_take_timings()
