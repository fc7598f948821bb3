"""Forces and reports the GPU path that a layer takes. Only a CUDA build has these."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._core.loader import native

PATHS = ("cluster", "grid", "bulk", "stepwise")
PASSES = ("forward", "backward")


@contextmanager
def force(path: str, *, one_replica: bool = False) -> Iterator[None]:
    """Makes every layer in the process take this path, or raise NotImplementedError.

    With `one_replica`, a small batch gets the tiles and rounds that it takes a large one to reach.
    """
    native._lstm_force_path(getattr(native._LstmPath, path), one_replica)
    try:
        yield
    finally:
        native._lstm_force_path(None, False)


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
    highway: bool = True,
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
        highway,
        native._lstm_allows_tf32(),
    )
