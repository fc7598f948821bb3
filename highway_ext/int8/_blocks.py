"""The prepared blocks that a layer keeps between calls. csrc/int8/kept_block.h has more."""

from collections.abc import Callable
from itertools import count
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core import torch_private
from .._core.loader import native

Buffers = dict[str, Any]
Names = tuple[str | None, ...]

_serials = count(1)


class Block(NamedTuple):
    bytes: Tensor
    watch: Any = None  # It notices changes to the buffers. A block for a single call has none.
    format: list[int] | None = None  # the layer's `format` buffer, if the host has read it
    late_format: Tensor | None = None  # or else a copy that arrives once `watch` has settled
    serial: int = 0  # No two blocks that are kept have the same.

    def known_format(self) -> list[int] | None:
        if self.late_format is None:
            return self.format
        return self.late_format.tolist() if self.watch.has_settled() else None


def are_plain(buffers: Buffers) -> bool:
    """Returns whether the buffers and any new tensor hold values, unlike fake or meta tensors."""
    with torch_private.without_function_modes():
        tensors = *buffers.values(), torch.empty(0, device="cpu")
    return all(tensor is None or native._int8_is_plain(tensor) for tensor in tensors)


class Blocks:
    """Keeps a layer's latest block, and any earlier ones that a CUDA graph still reads.

    `names` are those of the buffers that a block depends on, in the order of Sources.
    """

    def __init__(self, names: Names) -> None:
        self.names = names
        self.latest: Block | None = None
        self._kept: list[Block] = []
        self._lock = Lock()

    def renew(
        self, buffers: Buffers, settings: Any, prepare: Callable[[], Tensor], wait: bool
    ) -> Block:
        """Prepares and keeps a new block. The buffers must hold values: see `are_plain`.

        If they lie in the same memory as an earlier block's did, the new block takes that block's
        address, so that a CUDA graph which reads it sees the new weights.
        """
        # A TorchFunctionMode sees the same calls whether or not the block was current.
        with self._lock, torch_private.without_function_modes():
            storages = [t.untyped_storage() for t in buffers.values() if t is not None]
            watch = native._int8_watch(buffers, self.names, storages, settings)
            prepared, format = prepare(), buffers["format"]
            if prepared.is_cuda and torch.cuda.is_current_stream_capturing():
                return Block(prepared)
            late = format.to("cpu", non_blocking=True) if format.is_cuda and not wait else None
            earlier = next((b for b in self._kept if b.watch.is_of(buffers, self.names)), None)
            filled = watch.fill(prepared, earlier and earlier.watch)
            if filled is None:
                return Block(prepared)
            block = Block(
                filled, watch, format.tolist() if late is None else None, late, next(_serials)
            )
            others = (b for b in self._kept if b is not earlier and b.watch.is_in_a_graph())
            self.latest, self._kept = block, [block, *others]
            return block

    def forget(self) -> None:
        with self._lock:
            self.latest, self._kept = None, [b for b in self._kept if b.watch.is_in_a_graph()]
