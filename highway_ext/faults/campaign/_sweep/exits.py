"""Faults that have spread over whole images leave the sweep, and take the rest as a plain pass.

Following them further would save next to nothing, and costs copies, comparisons and waits.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor, fx

from .graph import Graph
from .steps import Step
from .versions import Versions, padded, united

_MOSTLY = 0.75
_GROUPS_IN_THE_ROOM = 16  # A smaller group would leave a GPU waiting for the host.


def _stand_apart(tensors: list[Tensor], others: Iterable[Tensor]) -> bool:
    own = {tensor.untyped_storage().data_ptr() for tensor in tensors}
    is_shared = any(other.untyped_storage().data_ptr() in own for other in others)
    return len(own) == len(tensors) and not is_shared


class Exits:
    """An exit lies before a step where the activations still to be read are at their smallest.

    Attributes:
        live: those activations, for the number of each such step.
    """

    def __init__(
        self,
        graph: Graph,
        steps: list[Step],
        last_reader: dict[fx.Node, int],
        earliest: int,
        fixed_batch: int | None,
    ) -> None:
        self._graph, self._steps, self._last_reader = graph, steps, last_reader
        self._fixed_batch = fixed_batch
        self._sizes = {node: sample.numel() for node, sample in graph.activations.items()}
        lives = [[graph.input]]
        for number, step in enumerate(steps):
            lives.append([n for n in (*lives[-1], step.node) if last_reader.get(n, -1) > number])
        values = [sum(map(self._sizes.__getitem__, live)) for live in lives]
        # Of several steps in a row with the same size, the last has masked the most.
        lasts = [n for n, (own, next) in enumerate(itertools.pairwise(values)) if own != next]
        self.live = {
            number: lives[number]
            for before, number in itertools.pairwise(lasts)
            if number >= earliest and values[before] > values[number] < values[number + 1]
        }

    def leaving(
        self, number: int, versions: list[Versions], newest: int, is_last: bool, room: int
    ) -> np.ndarray:
        """Chooses the faults that leave before this step.

        Those from `newest` on have only just struck. If `is_last`, no more will join.
        """
        everyone = united([each.faults for each in versions])
        is_spread = np.zeros(len(everyone), bool)
        for each in versions:
            is_spread[np.searchsorted(everyone, each.faults[each.shares() >= _MOSTLY])] = True
        spread = everyone[is_spread & (everyone < newest)]
        if is_last and len(spread) >= _MOSTLY * len(everyone):
            return everyone
        if self._fixed_batch:
            return spread[: len(spread) - len(spread) % self._fixed_batch]
        values = len(spread) * sum(map(self._sizes.__getitem__, self.live[number]))
        return spread if values * _GROUPS_IN_THE_ROOM >= room else spread[:0]

    def batches(self, number: int, faults: np.ndarray, room: int) -> Iterator[np.ndarray]:
        nodes = [*self.live[number], *(step.node for step in self._steps[number:])]
        most = max(room // max(map(self._sizes.__getitem__, nodes)), 1)
        size = self._fixed_batch or -(len(faults) // (-len(faults) // most))
        return (faults[first : first + size] for first in range(0, len(faults), size))

    def finish(self, number: int, versions: dict[fx.Node, Versions], faults: np.ndarray) -> Any:
        """Returns the model's output for one batch of faults that leave before this step."""
        size = self._fixed_batch or len(faults)
        values = {node: each.copied(faults) for node, each in versions.items()}
        if size > len(faults):
            values = {node: padded(tensor, size) for node, tensor in values.items()}
        for place, step in enumerate(self._steps[number:], number):
            given = [values[source] for source in step.sources]
            for source in step.sources:
                if self._last_reader[source] == place:
                    del values[source]
            # A strided activation starts out dense here, so the model's copy of it may be a view.
            writes = step.node in self._graph.changes_its_input
            are_spare = not writes or _stand_apart(given, values.values())
            # At the fixed size this is the model's own pass, so its tensors keep their strides.
            result = (step.evaluate if self._fixed_batch else step.on_batch)(given, are_spare)
            if step.node in self._last_reader:
                values[step.node] = result
        outputs: dict[fx.Node, Tensor] = {n: each[: len(faults)] for n, each in values.items()}
        return self._graph.evaluate(self._graph.output, outputs)
