"""Decides where a program restores the layout that the float model's tensors had.

The 8-bit layers write channels-last, and the float code after them mostly keeps that. So a tensor
that comes from a step is *loose*: it has the right values, and any strides.
"""

import math

from ._graphs.graph import Graph
from ._graphs.layouts import use_of
from ._graphs.templates import refs_in
from ._plan import Step


class Layouts:
    """`restored` are the values that are given their layout as soon as they exist as floats."""

    def __init__(self, graph: Graph, steps: list[Step]) -> None:
        taken = {number for step in steps for number in step.nodes}
        written = {number for step in steps for number in step.outputs}
        floats = [node for node in graph.nodes if node.number not in taken]
        self.loose = set(written)
        viewed: set[int] = set()  # These share their memory with another value.
        changed: set[int] = set()
        for node in floats:
            if self.loose.isdisjoint(node.reads):
                continue
            results = graph.forms.keys() & refs_in(node.result)
            self.loose |= results
            if use_of(node) != "computes":
                viewed.update(results, node.reads if results else ())
            if node.changes:
                changed.update(node.reads[:1] if node.op == "call" else node.reads)
        if viewed & changed:
            # A copy in the place of a view, or the reverse, would change who sees a write.
            self.loose, self.restored = set(), written
            return

        def size(number: int) -> int:
            return math.prod(graph.forms[number].shape)

        wanted = set(refs_in(graph.scope.output))
        for node in reversed(floats):
            grown = max(map(size, self.loose.intersection(wanted, refs_in(node.result))), default=0)
            # Before an upsampling there is less to transpose than after it.
            wanted.update(
                n
                for n in self.loose.intersection(node.reads)
                if use_of(node) is None or size(n) < grown
            )
        self.restored = wanted & self.loose
