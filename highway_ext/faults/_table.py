"""Many faults at once, as the rows of an array, and the layers that they aim at."""

from dataclasses import dataclass, field

import numpy as np

from .._sites.sites import Site
from ._places import Places

FAULT = np.dtype(
    [
        ("trial", np.int64),  # The faults of one trial strike together.
        ("target", np.int32),  # an index into a list of Targets
        ("site", np.uint8),
        ("kind", np.uint8),
        ("image", np.int64),  # or -1 for all
        ("place", np.int64),  # a Fault's index, flattened in the site's shape
        ("step", np.int32),  # or -1 for none
        ("operand", np.int64),  # a mask of bits, a seed, or the bits of a float64 value
        ("turn", np.int32),  # orders a trial's faults in different targets, which may meet
    ]
)
NO_FAULTS = np.empty(0, FAULT)


@dataclass(frozen=True)
class Target:
    """What a campaign aims at: one call of one layer, or a weight or bias in all of its calls."""

    layer: str
    call: int | None  # None for every call
    shapes: dict[Site, tuple[int, ...]]  # for each of its sites, what a Fault's index lies in
    widths: dict[Site, int]  # in bits
    steps: int  # in a chain; 0 in an int8 layer, where only the finished sum takes faults
    tied: tuple[str, ...] = ()  # the other layers that hold this weight or bias
    # A parameter's name, if it is a target of its own. None also stands for the site's name.
    parameter: str | None = None
    forward: int | None = None  # the pass, where an input takes several; None for every pass
    # A results file holds neither of the rest. The first says that the parameter is read with no
    # row for each image, so that a fault in it cannot be kept to one image of many.
    is_unbatched: bool = field(default=False, compare=False)
    places: Places | None = field(default=None, compare=False, repr=False)

    @property
    def is_stored(self) -> bool:
        """Whether it is a weight or a bias alone."""
        return max(self.shapes) <= Site.BIAS
