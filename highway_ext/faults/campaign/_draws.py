"""Random numbers that are pure functions of a key and a counter.

A results file holds outcomes alone, and its faults are drawn again when it is read. So nothing
here may change without a new version of that format, and nothing uses a library's generator or a
function, such as log, whose rounding differs between machines.
"""

import hashlib
import math

import numpy as np

from .._random import GOLDEN, draw, mixed

__all__ = ["Binomial", "draw", "key_of", "permuted"]

_ROUNDS = 6


def key_of(*parts: object) -> np.ndarray:
    digest = hashlib.sha256(" ".join(map(str, parts)).encode()).digest()
    return np.frombuffer(digest, "<u8", count=1)


def _feistel(x: np.ndarray, keys: np.ndarray, bits: int) -> np.ndarray:
    low_bits = np.uint64(bits // 2)
    masks = np.uint64((1 << (bits - bits // 2)) - 1), np.uint64((1 << bits // 2) - 1)
    halves = [x >> low_bits, x & masks[1]]
    for turn in range(_ROUNDS):
        side, salt = turn % 2, np.uint64((turn + 1) * GOLDEN % 2**64)
        halves[side] ^= mixed(halves[1 - side] + keys + salt) & masks[side]
    return halves[0] << low_bits | halves[1]


def permuted(indices: np.ndarray, keys: np.ndarray, size: int) -> np.ndarray:
    """Returns where each key's own shuffle of range(size) sends its index."""
    bits = max(2, (size - 1).bit_length())
    keys = np.broadcast_to(keys, indices.shape)
    x = _feistel(indices.astype(np.uint64), keys, bits)
    # The network shuffles a power of two. Going on along a cycle leads back into the range.
    outside = np.flatnonzero(x >= np.uint64(size))
    while outside.size:
        x[outside] = _feistel(x[outside], keys[outside], bits)
        outside = outside[x[outside] >= np.uint64(size)]
    # A few rounds over a few bits favour some values. A random rotation evens that out.
    return ((x + keys % np.uint64(size)) % np.uint64(size)).astype(np.int64)


class Binomial:
    """The number of successes in `size` tries, by inverting a table of its distribution."""

    def __init__(self, size: int, chance: float) -> None:
        mode = min(size, int((size + 1) * chance))
        # Beyond this, less than 2^-53 of the probability is left.
        reach = int(10 * math.sqrt(size * chance * (1 - chance))) + 30 if 0 < chance < 1 else 0
        self._least, self.most = max(0, mode - reach), min(size, mode + reach)
        up = np.arange(mode, self.most, dtype=np.float64)
        down = np.arange(mode, self._least, -1, dtype=np.float64)
        above = np.cumprod((size - up) * chance / ((up + 1) * (1 - chance)))
        below = np.cumprod(down * (1 - chance) / ((size - down + 1) * chance))
        running = np.cumsum(np.concatenate([below[::-1], [1.0], above]))
        self._running = running / running[-1]

    def __call__(self, keys: np.ndarray) -> np.ndarray:
        uniform = (mixed(keys) >> np.uint64(11)) * 2.0**-53
        return self._least + np.searchsorted(self._running, uniform, side="right")
