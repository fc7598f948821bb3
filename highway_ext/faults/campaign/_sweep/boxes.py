"""Boxes of pixels, as the columns of an array whose rows are top, left, bottom and right."""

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
    return (boxes[2] - boxes[0]) * (boxes[3] - boxes[1])


def whole(count: int, height: int, width: int) -> np.ndarray:
    return np.broadcast_to(np.array([[0], [0], [height], [width]]), (4, count))


def single(y: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.stack([y, x, y + 1, x + 1])


def reached(boxes: np.ndarray, window: Window, height: int, width: int) -> np.ndarray:
    """The positions of the window, among so many, that may see the boxes. Some may be empty."""
    size, stride, padding, dilation = np.array(window)[..., None]
    first = np.maximum(-((dilation * (size - 1) - padding - boxes[:2]) // stride), 0)
    end = np.minimum((boxes[2:] - 1 + padding) // stride + 1, [[height], [width]])
    return np.concatenate([first, np.maximum(end, first)])


def laid_out(boxes: np.ndarray) -> np.ndarray:
    """Boxes one after another, as the kernels take them: top, left, height, width, first pixel."""
    sides = boxes[2:] - boxes[:2]
    pixels = sides[0] * sides[1]
    return np.concatenate([boxes[:2], sides, (np.cumsum(pixels) - pixels)[None]], dtype=np.int32)
