"""Runs a float model with its regions interpreted, to look at the tensors inside them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from .._core.models import tensors_in
from ._regions import Region


class Watcher(fx.Interpreter):
    """Runs a region node by node. A subclass looks at each result."""

    def __init__(self, region: Region) -> None:
        super().__init__(region.module, graph=region.graph)
        self.region = region
        self.extra_traceback = False


@contextmanager
def interpreting(watchers: Sequence[Watcher]) -> Iterator[None]:
    """Makes each watcher run in place of its region's forward."""
    for watcher in watchers:
        vars(watcher.region.module)["forward"] = watcher.run
    try:
        yield
    finally:
        for watcher in watchers:
            del vars(watcher.region.module)["forward"]


@dataclass(frozen=True)
class Form:
    shape: torch.Size
    dtype: torch.dtype
    channels_last: bool


class Survey(Watcher):
    """Finds each tensor's shape, dtype and layout, and the changes in place that the graph hides.

    Those come through a view, from inside a closed module, or fall on the caller's own tensor.
    An 8-bit copy would miss them, so every node that they touch has to stay float.
    """

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.forms: dict[fx.Node, Form] = {}
        self._versions: dict[fx.Node, list[int]] = {}
        self._owners: dict[fx.Node, fx.Node] = {}  # the node that allocated each one's memory
        self._stale: set[fx.Node] = set()

    def run(self, *inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        result = super().run(*inputs)
        for node, tensor in zip(self.region.nodes, inputs, strict=False):
            self._check(node, tensor)
        return result

    def run_node(self, n: fx.Node) -> Any:
        sources = {source: self.env[source] for source in n.all_input_nodes}
        for source, value in sources.items():
            self._check(source, value)
        result = super().run_node(n)
        memory = _memory_of(result)
        shared = (self._owners[s] for s, value in sources.items() if memory & _memory_of(value))
        self._owners[n] = next(shared, n)
        if isinstance(result, Tensor):
            last = result.is_contiguous(memory_format=torch.channels_last)
            self.forms[n] = Form(result.shape, result.dtype, last and not result.is_contiguous())
        self._versions[n] = _versions_of(result)
        return result

    def _check(self, node: fx.Node, value: Any) -> None:
        if _versions_of(value) != self._versions[node]:
            self._stale.add(node)

    def entangled(self) -> set[fx.Node]:
        owners = {self._owners[node] for node in self._stale}
        sharers = {node for node, owner in self._owners.items() if owner in owners}
        readers = {user for n in self._stale for user in n.users}
        return sharers | readers


def _strided_in(value: Any) -> list[Tensor]:
    return [x for x in tensors_in(value) if x.layout == torch.strided]


def _memory_of(value: Any) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _strided_in(value)}


def _versions_of(value: Any) -> list[int]:
    return [tensor._version for tensor in _strided_in(value)]
