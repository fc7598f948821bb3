"""Forces and reports the GPU path that a layer takes. Only a CUDA build has these."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._core.loader import native

PATHS = ("row", "block", "cluster", "grid", "bulk", "tiled", "stepwise", "direct")
PASSES = ("forward", "backward")


@contextmanager
def force(path: str, *, one_replica: bool = False, cut: int | None = None) -> Iterator[None]:
    """Makes every layer in the process take this path, or raise NotImplementedError.

    The direct path has no backward pass, so that one goes stepwise.

    With `one_replica`, a small batch gets the tiles and rounds that it takes a large one to reach.
    `cut` picks one of a path's plans, by its attribute of that name.
    """
    native._lstm_force_path(getattr(native._LstmPath, path), one_replica, cut)
    try:
        yield
    finally:
        native._lstm_force_path(None, False, None)


@contextmanager
def force_in_turn() -> Iterator[None]:
    """Makes the two directions of every layer in the process run one after the other."""
    native._lstm_force_in_turn(True)
    try:
        yield
    finally:
        native._lstm_force_in_turn(False)


@contextmanager
def force_wavefront(lanes: int, chunk_steps: int) -> Iterator[None]:
    """Makes every stack in the process that can be a wavefront one, on the CPU too."""
    native._rnn_force_wavefront(native._RnnWavefront(lanes, chunk_steps))
    try:
        yield
    finally:
        native._rnn_force_wavefront(None)


@contextmanager
def prefer_kernels() -> Iterator[None]:
    """Sends every plain call in the process to the kernels, even where PyTorch is faster."""
    native._rnn_prefer_kernels(True)
    try:
        yield
    finally:
        native._rnn_prefer_kernels(False)


def last_taken(pass_: str) -> str | None:
    """The path of the process's latest forward or backward pass."""
    path = native._lstm_last_path(getattr(native._LstmPass, pass_))
    return None if path is None else path.name


def plans(
    hidden: int,
    batch: int,
    dtype: torch.dtype,
    *,
    pass_: str = "forward",
    path: str | None = None,
    cell: str = "highway",
    steps: int = 100,
    device: Any = None,
    has_mma: bool = True,
    both_ways: bool = False,
    proj_size: int = 0,
) -> list[Any]:
    """The ways that a layer could run, with the one that should be quickest first.

    They are for the current card, or for a `native._Device`, which is a Pascal or a Volta without
    `has_mma`. With `path`, they are that path's, and may be none.
    """
    return native._lstm_plans(
        None if path is None else getattr(native._LstmPath, path),
        getattr(native._LstmPass, pass_),
        device or native._current_device(),
        has_mma if device else native._has_turing_tensor_cores(),
        getattr(native._Dtype, str(dtype).removeprefix("torch.")),
        hidden,
        batch,
        steps,
        cell,
        both_ways,
        proj_size,
    )


def plan(hidden: int, batch: int, dtype: torch.dtype, **options: Any) -> Any:
    """The first of `plans`, or None."""
    return next(iter(plans(hidden, batch, dtype, **options)), None)
