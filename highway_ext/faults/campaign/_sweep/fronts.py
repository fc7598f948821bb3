"""A front is a range of faults on its way through the steps."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import fx

from .versions import Versions

# A comparison costs a pass, and makes the host wait for a GPU. Once one has saved next to nothing,
# the faults have spread for good, and this many are left out unless new faults strike.
_IDLE_COMPARISONS = 3


class _Comparison:
    """Runs on the device while the host does other work."""

    def __init__(self, node: fx.Node, versions: Versions) -> None:
        found = versions.compared()
        self.node, self._found = node, found.to("cpu", non_blocking=True)
        self._end = (
            torch.cuda.current_stream(found.device).record_event() if found.is_cuda else None
        )

    def result(self) -> np.ndarray:
        if self._end is not None:
            self._end.synchronize()
        return self._found.numpy()


@dataclass
class Front:
    """The step that the faults from `first` to `end` have reached, and their versions there."""

    step: int
    first: int
    end: int
    versions: dict[fx.Node, Versions]  # of the activations that are still to be read
    may_leave: bool = True  # by an exit
    to_leave_out: int = 0  # comparisons
    comparison: _Comparison | None = None  # that is under way

    def start_comparison(self, node: fx.Node) -> None:
        if self.to_leave_out:
            self.to_leave_out -= 1
        else:
            self.comparison = _Comparison(node, self.versions[node])

    def end_comparison(self) -> None:
        """Waits for any that is under way, and drops what it shows to be masked."""
        if self.comparison is None:
            return
        node, compared, self.comparison = self.comparison.node, self.comparison.result(), None
        versions = self.versions.pop(node)
        rest = versions.unmasked(compared)
        if rest.extent() > 0.98 * versions.extent():
            self.to_leave_out = _IDLE_COMPARISONS
        if len(rest.faults):
            self.versions[node] = rest

    def part(self, first: int, end: int) -> "Front":
        chosen = self.chosen(lambda faults: (faults >= first) & (faults < end))
        return Front(self.step, first, end, chosen, self.may_leave)

    def chosen(self, keeps: Callable[[np.ndarray], np.ndarray]) -> dict[fx.Node, Versions]:
        found = {node: each.only(keeps(each.faults)) for node, each in self.versions.items()}
        return {node: each for node, each in found.items() if len(each.faults)}
