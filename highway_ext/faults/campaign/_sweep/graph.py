"""A model as a graph of activations: the tensors that have one row for each image.

Whatever else it computes (sizes, tuples, tensors that have the batch elsewhere) depends on the
batch, so it is computed again as a part of each activation that needs it.
"""

import operator
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, fx, nn

from ...._core.models import tensors_in
from ...._graph import operations, tracing
from ..._table import Target
from ...targets import takes_faults


class Unsuited(Exception):
    """Says why a model needs full passes."""


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _versions(value: Any) -> list[int]:
    return [leaf._version for leaf in tensors_in(value)]


def _has_a_row_an_image(one: Any, two: Any) -> bool:
    return (
        isinstance(one, Tensor)
        and isinstance(two, Tensor)
        and one.numel() > 0
        and (one.shape[:1], two.shape) == ((1,), (2, *one.shape[1:]))
    )


class Graph:
    def __init__(self, model: nn.Module, image: Tensor, struck: Container[nn.Module]) -> None:
        if _has_hooks(model):
            raise Unsuited("the model has hooks of its own")
        self.root = model
        closed = {
            module
            for module in self.root.modules()
            if takes_faults(module) or module in struck or _has_hooks(module)
        }
        try:
            traced = tracing.trace(self.root, 1, closed)
        except tracing.Untraceable as error:
            raise Unsuited(f"torch.fx cannot trace it ({error})") from error
        self.nodes: list[fx.Node] = list(traced.nodes)
        self.input, self.output = self.nodes[0], self.nodes[-1]
        self._interpreter = fx.Interpreter(self.root, False, graph=traced)

        self.changes_its_input: set[fx.Node] = set()
        # What each node gave for one image. Later nodes may have changed the values in place.
        self.samples = self._probe(image.clone())
        doubled = self._probe(torch.cat([image, image]))
        # For each node, the activations that it is computed from.
        self.sources: dict[fx.Node, list[fx.Node]] = {}
        self.activations: dict[fx.Node, Tensor] = {self.input: self.samples[self.input]}
        for node in self.nodes[1:]:
            self._place(node, doubled.get(node))
        if not all(node in self.activations for node in self.output.all_input_nodes):
            raise Unsuited("an output does not have one row for each image")
        self._require_no_checks()

    def _probe(self, images: Tensor) -> dict[fx.Node, Any]:
        values, versions = {self.input: images}, {self.input: _versions(images)}
        for node in self.nodes[1:]:
            read = [] if operations.is_query(node) else node.all_input_nodes
            if any(_versions(values[each]) != versions[each] for each in read):
                raise Unsuited(f"{node.name} reads a tensor that was changed through another name")
            try:
                values[node] = self.evaluate(node, values)
            except Exception as error:
                raise Unsuited(f"{node.name} fails on a batch of {len(images)}") from error
            versions[node] = _versions(values[node])
            # In-place dropout writes nothing, but a fault in its output goes into its input.
            is_in_place = getattr(self.module_of(node), "inplace", False) is True
            if is_in_place or any(_versions(values[each]) != versions[each] for each in read):
                self.changes_its_input.add(node)
        return values

    def _place(self, node: fx.Node, doubled: Any) -> None:
        sources: list[fx.Node] = []
        for each in node.all_input_nodes:
            sources += [each] if each in self.activations else self.sources[each]
            if each in self.changes_its_input and each not in self.activations:
                self.changes_its_input.add(node)
        self.sources[node] = list(dict.fromkeys(sources))
        if sources and node is not self.output and _has_a_row_an_image(self.samples[node], doubled):
            self.activations[node] = self.samples[node]

    def _require_no_checks(self) -> None:
        """A node that nothing reads would never be run on a fault's values, so could not raise."""
        from_values: set[fx.Node] = set()
        for node in self.nodes[1:-1]:
            read = [] if operations.is_query(node) else node.all_input_nodes
            if any(each in self.activations or each in from_values for each in read):
                from_values.add(node)
                is_idle = node in self.activations or node.target is operator.getitem
                if not node.users and not is_idle:
                    raise Unsuited(f"{node.name} may check values, and has no row for each image")

    def module_of(self, node: fx.Node) -> nn.Module | None:
        return self.root.get_submodule(str(node.target)) if node.op == "call_module" else None

    def computed_with(self, node: fx.Node) -> list[fx.Node]:
        """Returns the node, and all that `evaluate` computes between it and its sources."""
        found = [node]
        for each in found:
            found += [
                n for n in each.all_input_nodes if n not in self.activations and n not in found
            ]
        return found

    def evaluate(
        self, node: fx.Node, values: dict[fx.Node, Any], call: Callable[..., Any] | None = None
    ) -> Any:
        """`values` has at least the node's sources. `call` takes the place of the node's module."""

        def value_of(each: fx.Node) -> Any:
            if each not in values:
                values[each] = self.evaluate(each, values)
            return values[each]

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
        if call is not None:
            return call(*args, **kwargs)
        return getattr(self._interpreter, node.op)(node.target, args, kwargs)

    def nodes_of(self, targets: list[Target]) -> list[list[fx.Node]]:
        """For each target, the nodes that it strikes. All of a layer's calls must be among them."""
        nodes: dict[nn.Module, list[fx.Node]] = {}
        for node in self.activations:
            if (module := self.module_of(node)) is not None:
                nodes.setdefault(module, []).append(node)
        calls: dict[str, dict[int, None]] = {}
        for target in targets:
            if target.call is not None:
                calls.setdefault(target.layer, {})[target.call] = None
        node_of: dict[str, dict[int, fx.Node]] = {}
        for name, numbers in calls.items():
            own = nodes.get(self.root.get_submodule(name), [])
            if len(own) != len(numbers):
                raise Unsuited(f"{name or 'its layer'} is not a node of its graph")
            node_of[name] = dict(zip(numbers, own, strict=True))
        return [
            [
                node
                for name in (target.layer, *target.tied)
                for call, node in node_of.get(name, {}).items()
                if target.call in (None, call)
            ]
            for target in targets
        ]
