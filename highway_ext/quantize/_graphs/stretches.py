"""Finds the stretches of a program that run nothing but the int8 operators."""

from typing import NamedTuple

from .graph import Node
from .templates import refs_in


class Stretch(NamedTuple):
    nodes: list[Node]
    inputs: list[int]
    outputs: list[int]


def _is_arithmetic(node: Node) -> bool:
    """Whether it depends on nothing but the forms of tensors."""
    is_number = isinstance(node.target, str) and node.target.startswith("number.")
    return node.op == "guard" or node.is_query or (node.op == "call" and is_number)


def with_stretches(nodes: list[Node], results: list[int]) -> list[Node | Stretch]:
    """Groups the nodes. What a stretch can do without comes ahead of it."""
    groups: list[Node | list[Node]] = []
    held: list[Node] = []
    made: set[int] = set()
    for node in nodes:
        is_free = node.op == "tensor" or _is_arithmetic(node)
        if node.is_ours or (is_free and not made.isdisjoint(node.reads)):
            held.append(node)
            made.update(refs_in(node.result))
            continue
        if held and not (is_free or (node.is_pure and made.isdisjoint(node.reads))):
            groups.append(held)
            held, made = [], set()
        groups.append(node)
    groups += [held] if held else []

    grouped: list[Node | Stretch] = []
    wanted = set(results)
    for group in reversed(groups):
        members = group if isinstance(group, list) else [group]
        reads = dict.fromkeys(number for node in members for number in node.reads)
        if isinstance(group, list):
            own = dict.fromkeys(number for node in group for number in refs_in(node.result))
            inputs, outputs = [n for n in reads if n not in own], [n for n in own if n in wanted]
            grouped.append(Stretch(group, inputs, outputs))
        else:
            grouped.append(group)
        wanted.update(reads)
    return grouped[::-1]
