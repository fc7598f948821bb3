"""Boxes of pixels, as the columns of an array whose rows are top, left, bottom and right.

The host's work on these limits a GPU's speed, so they are kept as int32, with contiguous rows.
"""

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    size: tuple[int, int] = (1, 1)
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)  # above and to the left
    dilation: tuple[int, int] = (1, 1)

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]


def areas(boxes: np.ndarray) -> np.ndarray:
    return np.multiply(boxes[2] - boxes[0], boxes[3] - boxes[1], dtype=np.int64)


def whole(count: int, height: int, width: int) -> np.ndarray:
    return np.broadcast_to(np.array([[0], [0], [height], [width]], np.int32), (4, count))


def single(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.stack([y, x, y + 1, x + 1], dtype=np.int32)


def reached(boxes: np.ndarray, window: Window, height: int, width: int) -> np.ndarray:
    """The positions of the window, among so many, that may see the boxes. Some may be empty."""
    found = np.empty(boxes.shape, np.int32)
    for axis, (size, stride, padding, dilation) in enumerate(zip(*window, strict=True)):
        first = boxes[axis] + (padding - dilation * (size - 1) + stride - 1)
        end = boxes[axis + 2] + (padding + stride - 1)
        if stride > 1:
            first, end = first // stride, end // stride
        np.maximum(first, 0, out=found[axis])
        np.maximum(np.minimum(end, (height, width)[axis]), found[axis], out=found[axis + 2])
    return found


def laid_out(boxes: np.ndarray) -> np.ndarray:
    """Boxes one after another, as the kernels take them: top, left, height, width, first pixel."""
    found = np.empty((5, boxes.shape[1]), np.int32)
    found[:2], found[4, :1] = boxes[:2], 0
    np.subtract(boxes[2:], boxes[:2], out=found[2:4])
    np.cumsum(found[2, :-1] * found[3, :-1], out=found[4, 1:])
    return found
