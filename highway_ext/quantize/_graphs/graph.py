"""What one call of a module computed: its nodes in order, and the calls of modules within it."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import torch

from .functions import QUERIES
from .layouts import layout_use_of
from .templates import Ref, from_plain, mapped, refs_in, to_plain


class Form(NamedTuple):
    """What a tensor was like when it was recorded."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool


@dataclass
class Node:
    """One line of a graph. The template `result` names the values that it gives.

    | op | what it does |
    | --- | --- |
    | "tensor" | fetches the tensor at the path `target` |
    | "call" | calls the function named `target`. In a program it may also be an object. |
    | "module" | calls the module at the path `target` |
    | "guard" | gives up unless its two arguments are equal, so that the module's Python runs |
    """

    number: int
    op: str
    target: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    is_pure: bool = False  # It may be left out if nothing reads it.
    changes: tuple[int, ...] = ()  # the nodes that allocated the memory that it writes to
    is_opaque: bool = False  # It calls a module whose forward was not recorded.
    layout_use: str | None = None  # of a module whose forward was recorded: see `layouts`
    is_ours: bool = False  # In a program: it runs no kernel but those of the int8 operators.

    @property
    def reads(self) -> list[int]:
        return refs_in((self.args, self.kwargs))

    @property
    def is_query(self) -> bool:
        return self.op == "call" and self.target in QUERIES


@dataclass
class Scope:
    """A call of a module, which made the nodes from `first` up to `end`."""

    path: str
    first: int  # No node has this number, until the call itself becomes one.
    end: int = 0
    # These are None if a template cannot hold them, or if the call changed a container.
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    output: Any = None

    def __contains__(self, number: int) -> bool:
        return self.first <= number < self.end


@dataclass
class Graph:
    """Paths are those of the whole model. `scopes` starts with its own, and outer ones lead."""

    nodes: list[Node]
    scopes: list[Scope]
    forms: dict[int, Form]

    @property
    def scope(self) -> Scope:
        return self.scopes[0]

    def readers(self) -> dict[int, list[Node | None]]:
        """Returns the nodes that read each value, queries aside. None stands for the caller."""
        readers: dict[int, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for number in [] if node.is_query else dict.fromkeys(node.reads):
                readers[number].append(node)
        for number in refs_in(self.scope.output):
            readers[number].append(None)
        return readers

    def scope_of(self, number: int) -> Scope:
        return next((s for s in reversed(self.scopes) if number in s), self.scope)

    def part(self, scope: Scope) -> "Graph | None":
        """Returns the graph of an inner call, or None if that call cannot run by itself."""
        if scope.args is None:
            return None
        nodes = [node for node in self.nodes if node.number in scope]
        made = {number for node in nodes for number in refs_in(node.result)}
        read = {number for node in nodes for number in node.reads} | {*refs_in(scope.output)}
        if not read <= made | {*refs_in((scope.args, scope.kwargs))}:
            return None
        later = [n for node in self.nodes if node.number >= scope.end for n in node.reads]
        if made.intersection([*later, *refs_in(self.scope.output)]) - {*refs_in(scope.output)}:
            return None
        paths = [node.target for node in nodes if node.op in ("tensor", "module")]
        if not all(is_within(path, scope.path) for path in paths):
            return None
        return Graph(nodes, [each for each in self.scopes if each.first in scope], self.forms)

    def can_give_up(self) -> bool:
        """Whether no guard comes after a change to an input, which Python would then repeat."""
        changing = [n.number for n in self.nodes if any(c not in self.scope for c in n.changes)]
        return not changing or not any(
            n.op == "guard" and n.number > changing[0] for n in self.nodes
        )

    def collapsed(self, kept: set[int]) -> "Graph":
        """Calls each inner module as itself, unless it holds one of the `kept` nodes."""
        nodes, scopes, end = self.nodes, [self.scope], 0
        for scope in self.scopes[1:]:
            if scope.first < end:
                continue
            outputs = refs_in(scope.output)
            is_idle = not outputs or not all(number in scope for number in outputs)
            stays = is_idle or not is_within(scope.path, self.scope.path)
            part = None if stays or any(n in scope for n in kept) else self.part(scope)
            if part is None:
                scopes.append(scope)
                continue
            call = Node(scope.first, "module", scope.path, scope.args or (), scope.kwargs or {})
            call.result, end = scope.output, scope.end
            call.changes = tuple(c for node in part.nodes for c in node.changes if c not in scope)
            call.is_opaque = any(node.is_opaque for node in part.nodes)
            call.layout_use = layout_use_of(part.nodes, outputs)
            call.is_pure = all(node.is_pure for node in part.nodes)
            nodes = [*(node for node in nodes if node.number not in scope), call]
        return Graph(sorted(nodes, key=lambda node: node.number), scopes, self.forms).trimmed()

    def trimmed(self) -> "Graph":
        """Keeps only the forms of its own inputs and results."""
        used = {*refs_in([self.scope.args, self.scope.kwargs, *(n.result for n in self.nodes)])}
        return replace(self, forms={n: form for n, form in self.forms.items() if n in used})

    def to_plain(self) -> dict[str, Any]:
        return {
            "nodes": [to_plain(_values_of(node)) for node in self.nodes],
            "scopes": [to_plain(_values_of(scope)) for scope in self.scopes],
            "forms": [to_plain((number, *form)) for number, form in self.forms.items()],
        }

    @staticmethod
    def from_plain(plain: dict[str, Any]) -> "Graph":
        return Graph(
            [Node(*node) for node in from_plain(plain["nodes"])],
            [Scope(*scope) for scope in from_plain(plain["scopes"])],
            {int(number): Form(*form) for number, *form in from_plain(plain["forms"])},
        )


def _values_of(record: Any) -> tuple[Any, ...]:
    return tuple(getattr(record, each.name) for each in fields(record))


def without_unread(nodes: list[Node], output: Any) -> list[Node]:
    """Drops the pure nodes that nothing reads."""
    read, kept = set(refs_in(output)), []
    for node in reversed(nodes):
        if not node.is_pure or read.intersection(refs_in(node.result)):
            read.update(node.reads)
            kept.append(node)
    return kept[::-1]


def rewritten(node: Node, convert: Callable[[Ref], Any]) -> Node:
    args, kwargs = mapped((node.args, node.kwargs), convert)
    return replace(node, args=args, kwargs=kwargs)


def is_within(path: str, outer: str) -> bool:
    return not outer or f"{path}.".startswith(f"{outer}.")


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
