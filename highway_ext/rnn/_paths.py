"""Forces and reports the GPU path that a layer takes. Only a CUDA build has these."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._core.loader import native

PATHS = ("cluster", "grid", "bulk", "stepwise", "direct")
PASSES = ("forward", "backward")


@contextmanager
def force(path: str, *, one_replica: bool = False) -> Iterator[None]:
    """Makes every layer in the process take this path, or raise NotImplementedError.

    The direct path has no backward pass, so that one goes stepwise.

    With `one_replica`, a small batch gets the tiles and rounds that it takes a large one to reach.
    """
    native._lstm_force_path(getattr(native._LstmPath, path), one_replica)
    try:
        yield
    finally:
        native._lstm_force_path(None, False)


@contextmanager
def force_in_turn() -> Iterator[None]:
    """Makes the two directions of every layer in the process run one after the other."""
    native._lstm_force_in_turn(True)
    try:
        yield
    finally:
        native._lstm_force_in_turn(False)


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


def plan(
    hidden: int,
    batch: int,
    dtype: torch.dtype,
    *,
    pass_: str = "forward",
    path: str | None = None,
    cell: str = "highway",
    steps: int = 100,
    device: Any = None,
) -> Any:
    """How a layer would run on a `native._Device`, or on the current card.

    With `path`, the result is None if the layer cannot take it.
    """
    return native._lstm_plan(
        None if path is None else getattr(native._LstmPath, path),
        getattr(native._LstmPass, pass_),
        device or native._current_device(),
        getattr(native._Dtype, str(dtype).removeprefix("torch.")),
        hidden,
        batch,
        steps,
        cell,
        native._lstm_allows_tf32(),
    )
