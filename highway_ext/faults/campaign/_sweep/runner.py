"""The sweep: one walk through the graph, in which each fault joins at the layer that it strikes.

A fault in a weight or a bias strikes again at each later call that reads it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ...._core.models import tensors_in
from ...._sites.sites import Site
from ..._table import Target
from ...targets import takes_faults
from .._crashes import may_be_a_crash
from .._runner import RAISED
from .exits import Exits
from .graph import Graph, Unsuited
from .planning import plan
from .steps import Call, Crowded, Raised, require_room, versions_of
from .versions import Clean, Versions, bytes_of, united

_MOST_FAULTS = 2**15  # in a sweep
_MOST_IMAGES = 2**12
# A comparison costs a pass, and makes the host wait for a GPU. Once one has saved next to nothing,
# the faults have spread for good, and this many are left out unless new faults strike.
_IDLE_COMPARISONS = 3


def _memory_for(device: torch.device) -> tuple[int, int]:
    """The most values in a tensor of versions, and the most bytes of clean activations."""
    if device.type != "cuda":
        return 2**23, 2**30
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return min(2**29, free // 128), min(2**34, free // 4)


def _layers_of(targets: list[Target], struck: Sequence[int]) -> set[str]:
    """Names the layers that take faults, if a sweep can serve their weights and biases."""
    stored = [targets[number] for number in struck if targets[number].is_stored]
    holders = {name for target in stored for name in (target.layer, *target.tied)}
    names: dict[tuple[str, Site], str] = {}
    for target in targets:
        if target.layer in holders and target.is_unbatched:
            raise Unsuited(
                f"{target.layer} is also given an input that is not the batch, or is read"
            )
        if target.layer in holders and target.parameter is not None:
            key = target.layer, next(iter(target.shapes))
            if names.setdefault(key, target.parameter) != target.parameter:
                raise Unsuited(f"{target.layer} has several weights or biases")
    return holders | {targets[number].layer for number in struck}


@dataclass
class _Front:
    """The step that the faults from `first` to `end` have reached, and their versions there."""

    step: int
    first: int
    end: int
    versions: dict[fx.Node, Versions]  # of the activations that are still to be read
    may_leave: bool = True  # by an exit
    to_leave_out: int = 0  # comparisons

    def unmasked(self, versions: Versions) -> Versions:
        if self.to_leave_out:
            self.to_leave_out -= 1
            return versions
        rest = versions.unmasked()
        if rest.extent() > 0.98 * versions.extent():
            self.to_leave_out = _IDLE_COMPARISONS
        return rest

    def part(self, first: int, end: int) -> "_Front":
        chosen = self.chosen(lambda faults: (faults >= first) & (faults < end))
        return _Front(self.step, first, end, chosen, self.may_leave)

    def chosen(self, keeps: Callable[[np.ndarray], np.ndarray]) -> dict[fx.Node, Versions]:
        found = {node: each.only(keeps(each.faults)) for node, each in self.versions.items()}
        return {node: each for node, each in found.items() if len(each.faults)}


class Sweep:
    """A Runner for trials of one fault each."""

    @torch.no_grad()
    def __init__(
        self,
        model: nn.Module,
        targets: list[Target],
        example: Tensor,
        *,
        batch_size: int | None,
        struck: Sequence[int],
        fixed_batch: int | None = None,
    ) -> None:
        """`struck` has the places of the targets that can take a fault.

        With `fixed_batch`, an output has the bits of a batch of that size, and not of one image.
        """
        image, layers, chosen = example[:1], _layers_of(targets, struck), set(struck)
        self._batch_size = min(batch_size or _MOST_FAULTS, _MOST_FAULTS)
        self._graph = graph = Graph(model, image, set(map(model.get_submodule, layers)))
        needed = {
            number: target
            for number, target in enumerate(targets)
            if number in chosen
            or (
                not target.is_stored
                and (target.layer in layers or takes_faults(model.get_submodule(target.layer)))
            )
        }
        nodes = dict(zip(needed, graph.nodes_of(list(needed.values())), strict=True))
        calls = {nodes[n][0]: target for n, target in needed.items() if not target.is_stored}
        self.steps = plan(graph, calls, self._batch_size, fixed_batch)
        number_of = {step.node: number for number, step in enumerate(self.steps)}
        self._step_of_target = np.zeros(len(targets), np.int64)
        self._striking_again: dict[int, list[int]] = {}  # the weights and biases, for each step
        for place, own_nodes in nodes.items():
            self._step_of_target[place], *later = sorted(map(number_of.__getitem__, own_nodes))
            for number in later:
                self._striking_again.setdefault(number, []).append(place)
        self._last_reader = {source: n for n, s in enumerate(self.steps) for source in s.sources}
        self._last_reader |= dict.fromkeys(graph.sources[graph.output], len(self.steps))
        after_all_strikes = max(self._striking_again, default=0) + 1
        self._exits = Exits(graph, self.steps, self._last_reader, after_all_strikes, fixed_batch)

        self._room, clean_bytes = _memory_for(image.device)
        image_bytes = sum(each.numel() * each.element_size() for each in graph.activations.values())
        self.images_at_once = min(max(clean_bytes // image_bytes, 1), _MOST_IMAGES)

        self._clean: dict[fx.Node, Tensor] = {}
        ours, own = (
            [bytes_of(leaf[:1]) for leaf in tensors_in(output)]
            for output in (self.load(image), model(torch.cat([image] * (fixed_batch or 1))))
        )
        if len(ours) != len(own) or not all(map(torch.equal, ours, own)):
            raise Unsuited("its traced graph does not give its own output")

    @torch.no_grad()
    def load(self, images: Tensor) -> Any:
        self._clean = clean = {self._graph.input: images}
        for step in self.steps:
            clean[step.node] = step.on_batch([clean[source] for source in step.sources])
        return self._graph.evaluate(self._graph.output, dict(clean))

    @torch.no_grad()
    def run(self, faults: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        # The faults are numbered in the order in which they strike.
        faults = faults[np.argsort(self._step_of_target[faults["target"]], kind="stable")]
        for first in range(0, len(faults), self._batch_size):
            yield from self._sweep(faults[first : first + self._batch_size])

    def run_on_all(self, faults: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        count = len(self._clean[self._graph.input])
        table = np.repeat(faults, count)
        table["image"] = np.arange(len(table)) % count
        table["trial"] = table["trial"] * count + table["image"]
        return self.run(table)

    def _sweep(self, table: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        strikes_at = self._step_of_target[table["target"]]
        firsts = np.searchsorted(strikes_at, np.arange(len(self.steps) + 1)).tolist()
        images = table["image"].astype(np.int32)
        clean = {node: Clean(tensor, images) for node, tensor in self._clean.items()}
        # Depth first, so that only one half of a crowded front grows at a time.
        fronts = [_Front(0, 0, len(table), {})]
        while fronts:
            front = fronts.pop()
            try:
                while front.step < len(self.steps):
                    first, end = firsts[front.step : front.step + 2]
                    if front.versions and front.may_leave and front.step in self._exits.live:
                        newest, is_last = firsts[front.step - 1], first >= front.end
                        for faults, output in self._leave(front, newest, is_last, clean):
                            yield table["trial"][faults], output
                    struck = np.arange(max(first, front.first), min(end, front.end))
                    if again := self._striking_again.get(front.step):
                        earlier = table["target"][front.first : min(first, front.end)]
                        struck = np.r_[
                            front.first + np.flatnonzero(np.isin(earlier, again)), struck
                        ]
                    self._advance(front, struck, table, clean)
                if front.versions:
                    survivors, output = self._outputs(front, clean)
                    yield table["trial"][survivors], output
            except Crowded as crowded:
                fronts += [front.part(crowded.cut, front.end), front.part(front.first, crowded.cut)]
            except Raised as raised:
                if len(raised.faults) > 1:
                    end = start = raised.faults[len(raised.faults) // 2]
                else:
                    yield table["trial"][raised.faults], RAISED
                    end, start = raised.faults[0], raised.faults[0] + 1
                fronts += [front.part(start, front.end), front.part(front.first, end)]

    def _leave(
        self, front: _Front, newest: int, is_last: bool, clean: dict[fx.Node, Clean]
    ) -> Iterator[tuple[np.ndarray, Any]]:
        exits, step, gone = self._exits, front.step, 0
        leaving = exits.leaving(step, list(front.versions.values()), newest, is_last, self._room)
        if not len(leaving):
            return
        versions = {node: self._versions(front, node, clean[node]) for node in exits.live[step]}
        for batch in exits.batches(step, leaving, self._room):
            try:
                output = exits.finish(step, versions, batch)
            except Exception as error:
                if not may_be_a_crash(error, self._clean[self._graph.input].device):
                    raise
                front.may_leave = False  # The steps find out which faults make the model raise.
                break
            gone += len(batch)
            yield batch, output
        front.versions = front.chosen(lambda faults: ~np.isin(faults, leaving[:gone]))

    def _versions(self, front: _Front, node: fx.Node, clean: Clean) -> Versions:
        if node in front.versions:
            return front.versions[node]
        return versions_of(clean, self._graph.activations[node], np.arange(0), clean.tensor[:0])

    def _advance(
        self, front: _Front, struck: np.ndarray, table: np.ndarray, clean: dict[fx.Node, Clean]
    ) -> None:
        step = self.steps[front.step]
        if len(struck) or any(source in front.versions for source in step.sources):
            finished = [node for node in step.sources if self._last_reader[node] == front.step]
            sources = [self._versions(front, node, clean[node]) for node in step.sources]
            is_last = len(finished) == len(sources)
            result = step.run(Call(sources, clean[step.node], struck, table, self._room, is_last))
            for node in finished:
                front.versions.pop(node, None)
            if len(struck):
                front.to_leave_out = 0
            if step.may_mask and len(result.faults):
                result = front.unmasked(result)
            if len(result.faults) and step.node in self._last_reader:
                front.versions[step.node] = result
        front.step += 1

    def _outputs(self, front: _Front, clean: dict[fx.Node, Clean]) -> tuple[np.ndarray, Any]:
        nodes = self._graph.sources[self._graph.output]
        faults = united([each.faults for each in front.versions.values()])
        require_room(self._room, faults, max(self._graph.activations[n].numel() for n in nodes))
        values = {node: self._versions(front, node, clean[node]).whole(faults) for node in nodes}
        return faults, self._graph.evaluate(self._graph.output, values)
