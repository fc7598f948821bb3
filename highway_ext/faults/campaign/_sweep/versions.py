"""The faulty versions of one activation. A fault that has no version there has left it clean.

Faults are numbered within a sweep, and always kept in rising order.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...._core.operators import operators
from . import boxes
from .boxes import Window

_PLAIN = Window()


def bytes_of(rows: Tensor) -> Tensor:
    return rows.reshape(len(rows), math.prod(rows.shape[1:])).contiguous().view(torch.uint8)


def memory_order(batch: Tensor) -> list[int]:
    return [0, *sorted(range(1, batch.dim()), key=lambda dim: -batch.stride()[dim])]


def padded(batch: Tensor, size: int) -> Tensor:
    """Fills the batch up with copies of its first image, and keeps its order in memory."""
    shape, order = (size, *batch.shape[1:]), memory_order(batch)
    found = torch.empty_permuted(shape, order, dtype=batch.dtype, device=batch.device)
    found[: len(batch)], found[len(batch) :] = batch, batch[:1]
    return found


def _places_of(wanted: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Returns each wanted fault's place among the held ones, or -1."""
    places = np.full(max([-1, *held[-1:], *wanted[-1:]]) + 1, -1)
    places[held] = np.arange(len(held))
    return places[wanted]


def _columns_for(
    wanted: np.ndarray, held: np.ndarray, columns: np.ndarray, absent: list[int]
) -> np.ndarray:
    """`columns` has one for each held fault. Returns one for each wanted fault."""
    if held is wanted:
        return columns
    padded = np.hstack([columns, np.array(absent, columns.dtype)[:, None]])
    return padded.take(_places_of(wanted, held), 1)


@dataclass(frozen=True)
class Clean:
    """An activation without faults, and the image that each fault strikes."""

    tensor: Tensor
    images: np.ndarray

    @property
    def block(self) -> int:
        """The pixels in a block of its patches. cuDNN's batch norm is slow on short ones."""
        return 512 if self.tensor.is_cuda else 64

    def rows(self, faults: np.ndarray) -> Tensor:
        """Each fault's image, with the dimensions in the same order in memory."""
        return Rows.of_batch(self, faults[:0], self.tensor[:0]).copied(faults)


@dataclass(frozen=True)
class Rows:
    """Whole versions, for an activation that is not a contiguous batch of float images."""

    clean: Clean
    faults: np.ndarray
    held: np.ndarray  # where they lie in `rows`
    rows: Tensor

    @staticmethod
    def of_batch(clean: Clean, faults: np.ndarray, batch: Tensor) -> "Rows":
        return Rows(clean, faults, np.arange(len(faults)), batch)

    def extent(self) -> int:
        return len(self.faults)

    def shares(self) -> np.ndarray:
        """How much of each version may differ from the clean image."""
        return np.ones(len(self.faults))

    def only(self, chosen: np.ndarray) -> "Rows":
        return Rows(self.clean, self.faults[chosen], self.held[chosen], self.rows)

    def whole(self, faults: np.ndarray) -> Tensor:
        """A batch with each of these faults' version. It must not be written."""
        is_alike = (
            len(self.rows) == len(faults) and self.rows.stride() == self.clean.tensor.stride()
        )
        return (
            self.rows if is_alike and np.array_equal(self.faults, faults) else self.copied(faults)
        )

    def copied(self, faults: np.ndarray) -> Tensor:
        """Like `whole`, but always in new memory."""
        clean, order = self.clean.tensor, memory_order(self.clean.tensor)
        found = operators.rows_gather(*self._arguments(faults)).view(clean.dtype)
        shape = len(faults), *(clean.shape[dim] for dim in order[1:])
        return found.view(shape).permute(np.argsort(order).tolist())

    def compared(self) -> Tensor:
        """Starts to compare the versions with the clean images."""
        return operators.rows_compare(*self._arguments(self.faults))

    def unmasked(self, compared: np.ndarray) -> "Rows":
        """Drops the faults whose version is clean."""
        return self.only(compared != 0)

    def _arguments(self, faults: np.ndarray) -> tuple[Tensor, ...]:
        (held,) = _columns_for(faults, self.faults, self.held[None], [-1])
        table = np.stack([self.clean.images[faults], held], 1, dtype=np.int32)
        order = memory_order(self.clean.tensor)
        both = (bytes_of(each.permute(order)) for each in (self.clean.tensor, self.rows))
        return *both, torch.from_numpy(table)


@dataclass(frozen=True)
class Patches:
    """Versions that are clean outside a box each. csrc/faults/patches/args.h has the layout."""

    clean: Clean
    faults: np.ndarray
    dirty: np.ndarray  # the boxes
    held: np.ndarray  # where they lie in `pixels`, perhaps inside larger ones: `boxes.laid_out`
    pixels: Tensor
    is_shared: bool = False  # with other Patches, so that `pixels` must not be written
    is_batch: bool = False  # whether `pixels` holds whole images, in the order of the faults

    @staticmethod
    def of_boxes(clean: Clean, faults: np.ndarray, dirty: np.ndarray, pixels: Tensor) -> "Patches":
        return Patches(clean, faults, dirty, boxes.laid_out(dirty), pixels)

    @staticmethod
    def of_batch(clean: Clean, faults: np.ndarray, batch: Tensor) -> "Patches":
        dirty = boxes.whole(len(faults), *clean.tensor.shape[2:])
        pixels = batch.flatten(2)[:, :, None]
        return Patches(clean, faults, dirty, boxes.laid_out(dirty), pixels, is_batch=True)

    @staticmethod
    def none(clean: Clean) -> "Patches":
        return Patches.of_batch(clean, np.empty(0, np.int64), clean.tensor[:0])

    def extent(self) -> int:
        return int(boxes.areas(self.dirty).sum())

    def shares(self) -> np.ndarray:
        """How much of each version may differ from the clean image."""
        return boxes.areas(self.dirty) / math.prod(self.clean.tensor.shape[2:])

    def only(self, chosen: np.ndarray) -> "Patches":
        places = np.flatnonzero(chosen)
        parts = self.faults[places], self.dirty.take(places, 1), self.held.take(places, 1)
        return Patches(self.clean, *parts, self.pixels, is_shared=True, is_batch=self.is_batch)

    def whole(self, faults: np.ndarray) -> Tensor:
        """A batch with each of these faults' version. It must not be written."""
        if (
            self.is_batch
            and len(self.pixels) == len(faults)
            and np.array_equal(self.faults, faults)
        ):
            return self.pixels.view(-1, *self.clean.tensor.shape[1:])
        return self.copied(faults)

    def copied(self, faults: np.ndarray) -> Tensor:
        """Like `whole`, but always in new memory."""
        shape = self.clean.tensor.shape
        if self.is_batch or not len(self.faults):
            held = self.held[4] // (shape[2] * shape[3])
            return Rows(self.clean, self.faults, held, self.pixels.view(-1, *shape[1:])).copied(
                faults
            )
        wanted = boxes.whole(len(faults), *shape[2:])
        return self.gather(faults, wanted, block=shape[2] * shape[3]).view(-1, *shape[1:])

    def compared(self) -> Tensor:
        """Starts to compare the versions with the clean images."""
        return operators.patches_compare(*self._arguments(self.faults, self.dirty))

    def unmasked(self, compared: np.ndarray) -> "Patches":
        """Drops the faults whose version is clean, and shrinks the other boxes."""
        kept = np.flatnonzero(compared[:, 0])
        dirty = compared.take(kept, 0).T.copy()
        dirty[:2] = np.array(self.clean.tensor.shape[2:], np.int32)[:, None] - dirty[:2]
        return replace(self, faults=self.faults[kept], dirty=dirty, held=self.held.take(kept, 1))

    def gather(
        self,
        faults: np.ndarray,
        wanted: np.ndarray,
        window: Window = _PLAIN,
        outside: float = 0.0,
        block: int | None = None,
    ) -> Tensor:
        """What the window sees of each fault's version, at the positions in its wanted box."""
        numbers = [int(number) for pair in window for number in pair]
        arguments = self._arguments(faults, wanted)
        return operators.patches_gather(*arguments, numbers, outside, block or self.clean.block)

    def repacked(self) -> "Patches":
        pixels = self.gather(self.faults, self.dirty)
        return Patches.of_boxes(self.clean, self.faults, self.dirty, pixels)

    def is_spread_batch(self) -> bool:
        """Whether it is a batch, and so dirty that whole images cost less than their boxes."""
        pixels = len(self.faults) * math.prod(self.clean.tensor.shape[2:])
        return self.is_batch and 2 * self.extent() > pixels

    def is_packed(self) -> bool:
        """Whether `pixels` can be worked on as it is, and wastes less than repacking would cost."""
        blocks, _, _, block = self.pixels.shape
        used = self.extent() + block
        return not self.is_shared and block == self.clean.block and used >= 0.9 * blocks * block

    def holds_just(self, faults: np.ndarray, wanted: np.ndarray) -> bool:
        """Whether `gather` would only copy `pixels`."""
        block = self.clean.block
        return (
            not self.is_shared
            and self.pixels.shape[::3] == (-(-boxes.areas(wanted).sum() // block), block)
            and np.array_equal(self.faults, faults)
            and np.array_equal(self.held, boxes.laid_out(wanted))
        )

    def joined(self, later: "Patches") -> "Patches":
        """Joins two Patches that are both in blocks, and have no fault in common."""
        held = later.held + np.array([[0]] * 4 + [[len(self.pixels) * self.clean.block]], np.int32)
        faults = np.concatenate([self.faults, later.faults])
        order = np.argsort(faults, kind="stable")
        return Patches(
            self.clean,
            faults[order],
            np.hstack([self.dirty, later.dirty]).take(order, 1),
            np.hstack([self.held, held]).take(order, 1),
            torch.cat([self.pixels, later.pixels]),
        )

    def _arguments(self, faults: np.ndarray, wanted: np.ndarray) -> tuple[Any, ...]:
        table = np.empty((len(faults), 11), np.int32)
        table[:, 0], table[:, 6:] = self.clean.images[faults], boxes.laid_out(wanted).T
        table[:, 1:6] = _columns_for(faults, self.faults, self.held, [0] * 5).T
        return self.clean.tensor, self.pixels, torch.from_numpy(table)


Versions = Rows | Patches


def united(lists: list[np.ndarray]) -> np.ndarray:
    """Every fault that is in any of the lists."""
    lists = [faults for faults in lists if len(faults)]
    if len(lists) == 1:
        return lists[0]
    present = np.zeros(max(faults[-1] for faults in lists) + 1, bool)
    for faults in lists:
        present[faults] = True
    return np.flatnonzero(present)


def boxes_round(patches: list[Patches], faults: np.ndarray) -> np.ndarray:
    """For each fault, the smallest box that holds all of its boxes. It has at least one."""
    own = [_columns_for(faults, each.faults, each.dirty, [2**30, 2**30, 0, 0]) for each in patches]
    firsts, ends = (box[:2] for box in own), (box[2:] for box in own)
    return np.concatenate([reduce(np.minimum, firsts), reduce(np.maximum, ends)])
