"""The sweep: one walk through the graph, in which each fault joins at the layer that it strikes.

A fault in a weight or a bias strikes again at each later call that reads it.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ...._core.models import tensors_in
from ...._sites.sites import Site
from ..._structures import joined, tensors_of
from ..._table import Target
from ...targets import takes_faults
from .._crashes import may_be_a_crash
from .._runner import RAISED, Outputs
from .exits import Exits
from .fronts import Front
from .graph import Graph, Unsuited
from .planning import plan
from .steps import Call, Crowded, Raised, require_room, versions_of
from .versions import Clean, Versions, bytes_of, united

_MOST_FAULTS = 2**15  # in a sweep
_MOST_IMAGES = 2**12
_MERGED_IN_THE_ROOM = 64
_FRONTS_AT_ONCE = 2  # The host works on one while a GPU works on the other.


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


def _merged(outputs: Outputs, room: int) -> Outputs:
    """Joins small batches, since judging one costs the host as much whatever its size."""
    held: list[tuple[np.ndarray, Any]] = []
    values = 0

    def together() -> tuple[np.ndarray, Any]:
        trials, batches = zip(*held, strict=True)
        return (np.concatenate(trials), joined(batches)) if len(held) > 1 else held[0]

    for trials, output in outputs:
        if output is RAISED:
            yield trials, output
            continue
        held.append((trials, output))
        values += sum(tensor.numel() for tensor in tensors_of(output))
        if values * _MERGED_IN_THE_ROOM >= room:
            yield together()
            held, values = [], 0
    if held:
        yield together()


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
    def run(self, faults: np.ndarray) -> Outputs:
        # The faults are numbered in the order in which they strike.
        faults = faults[np.argsort(self._step_of_target[faults["target"]], kind="stable")]
        for first in range(0, len(faults), self._batch_size):
            yield from _merged(self._sweep(faults[first : first + self._batch_size]), self._room)

    def run_on_all(self, faults: np.ndarray) -> Outputs:
        count = len(self._clean[self._graph.input])
        table = np.repeat(faults, count)
        table["image"] = np.arange(len(table)) % count
        table["trial"] = table["trial"] * count + table["image"]
        return self.run(table)

    def _sweep(self, table: np.ndarray) -> Outputs:
        strikes_at = self._step_of_target[table["target"]]
        firsts = np.searchsorted(strikes_at, np.arange(len(self.steps) + 1)).tolist()
        images = table["image"].astype(np.int32)
        clean = {node: Clean(tensor, images) for node, tensor in self._clean.items()}
        # Depth first, so that few parts of a crowded front grow at a time.
        fronts, moving = [Front(0, 0, len(table), {})], deque[Front]()
        while fronts or moving:
            front = fronts.pop() if fronts and len(moving) < _FRONTS_AT_ONCE else moving.popleft()
            try:
                for faults, output in self._move(front, firsts, table, clean):
                    yield table["trial"][faults], output
                if front.comparison:
                    moving.append(front)
            except Crowded as crowded:
                fronts += [front.part(crowded.cut, front.end), front.part(front.first, crowded.cut)]
            except Raised as raised:
                if len(raised.faults) > 1:
                    end = start = raised.faults[len(raised.faults) // 2]
                else:
                    yield table["trial"][raised.faults], RAISED
                    end, start = raised.faults[0], raised.faults[0] + 1
                fronts += [front.part(start, front.end), front.part(front.first, end)]

    def _move(
        self, front: Front, firsts: list[int], table: np.ndarray, clean: dict[fx.Node, Clean]
    ) -> Outputs:
        """Goes on to the next comparison, or to the end. `firsts` has each step's first fault."""
        front.end_comparison()
        while front.step < len(self.steps):
            first, end = firsts[front.step : front.step + 2]
            if front.versions and front.may_leave and front.step in self._exits.live:
                yield from self._leave(front, firsts[front.step - 1], first >= front.end, clean)
            struck = np.arange(max(first, front.first), min(end, front.end))
            if again := self._striking_again.get(front.step):
                earlier = table["target"][front.first : min(first, front.end)]
                struck = np.r_[front.first + np.flatnonzero(np.isin(earlier, again)), struck]
            self._advance(front, struck, table, clean)
            if front.comparison:
                return
        if front.versions:
            yield self._outputs(front, clean)

    def _leave(
        self, front: Front, newest: int, is_last: bool, clean: dict[fx.Node, Clean]
    ) -> Outputs:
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

    def _versions(self, front: Front, node: fx.Node, clean: Clean) -> Versions:
        if node in front.versions:
            return front.versions[node]
        return versions_of(clean, self._graph.activations[node], np.arange(0), clean.tensor[:0])

    def _advance(
        self, front: Front, struck: np.ndarray, table: np.ndarray, clean: dict[fx.Node, Clean]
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
            if len(result.faults) and step.node in self._last_reader:
                front.versions[step.node] = result
                if step.may_mask:
                    front.start_comparison(step.node)
        front.step += 1

    def _outputs(self, front: Front, clean: dict[fx.Node, Clean]) -> tuple[np.ndarray, Any]:
        nodes = self._graph.sources[self._graph.output]
        faults = united([each.faults for each in front.versions.values()])
        require_room(self._room, faults, max(self._graph.activations[n].numel() for n in nodes))
        values = {node: self._versions(front, node, clean[node]).whole(faults) for node in nodes}
        return faults, self._graph.evaluate(self._graph.output, values)
