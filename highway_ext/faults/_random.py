"""Random bits that are a pure function of a key and a counter. Results files depend on them."""

import numpy as np

GOLDEN = 0x9E3779B97F4A7C15


def mixed(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def draw(keys: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Returns 64 random bits for each counter. They can serve as keys in turn."""
    return mixed(keys + (counters.astype(np.uint64) + np.uint64(1)) * np.uint64(GOLDEN))
