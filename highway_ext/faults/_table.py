"""Many faults at once, as the rows of an array, and the layers that they aim at."""

from dataclasses import dataclass, field

import numpy as np

from .._sites.sites import Site

FAULT = np.dtype(
    [
        ("trial", np.int64),  # The faults of one trial strike together.
        ("target", np.int32),  # an index into a list of Targets
        ("site", np.uint8),
        ("kind", np.uint8),
        ("image", np.int64),  # or -1 for all
        ("place", np.int64),  # a Fault's index, flattened in the site's shape
        ("step", np.int32),  # or -1 for none
        ("operand", np.int64),  # a mask of bits, or the bits of a float64 value
    ]
)


@dataclass(frozen=True)
class Target:
    """What a campaign aims at: one call of one layer, or a weight or bias in all of its calls."""

    layer: str
    call: int | None  # None for every call
    shapes: dict[Site, tuple[int, ...]]  # for each of its sites, what a Fault's index lies in
    widths: dict[Site, int]  # in bits
    steps: int  # in a chain; 0 in an int8 layer, where only the finished sum takes faults
    tied: tuple[str, ...] = ()  # the other layers that hold this weight or bias
    # Whether the layer's weight or bias also serves a call whose first dimension is not the batch.
    # There, a fault cannot be kept to one image of many.
    is_also_unbatched: bool = field(default=False, compare=False)
