"""What a campaign asks of the code that runs its faults."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

# In place of an output: the model raised on this one trial, which is left to the campaign.
RAISED = object()

Outputs = Iterator[tuple[np.ndarray, Any]]  # trials' numbers, with their outputs


class Runner(Protocol):
    """Whatever it batches or skips, an output has the bits that the model gives one image alone.

    An output has the model's own structure, and each tensor in it has one row for each image or
    trial.
    """

    images_at_once: int  # the most that `load` should be given

    def load(self, images: Any) -> Any:
        """Takes a contiguous batch on the model's device. Returns its clean output, or an Apart."""

    def run(self, faults: np.ndarray) -> Outputs:
        """Yields trials' numbers with their outputs, in any order. `image` counts loaded images.

        A trial that is never yielded has its image's clean output. An output may be `RAISED`.
        """

    def run_on_all(self, faults: np.ndarray) -> Outputs:
        """Like `run`, but each trial meets every loaded image. The faults are in order of trial.

        It yields `trial * images + image` in place of a trial's number.
        """
