"""A channel shuffle: `F.channel_shuffle`, or the reshaping and transposing that spell it out."""

from typing import TYPE_CHECKING, Any, ClassVar

from .._graphs.functions import label_of
from .._graphs.graph import Node
from .._plan import Step
from ._rule import Operation, Rule, require_known
from .cat import Cat

if TYPE_CHECKING:
    from .._planning import Planner

_SWAPS = {"transpose": [(1, 2), (2, 1)], "permute": [(0, 2, 1, 3, 4)]}


def _read(input: Any, groups: Any) -> Operation:
    require_known("its groups are computed per call", groups)
    return Operation([input], {"groups": groups})


def _swaps_groups(node: Node) -> bool:
    dims = tuple(
        d for arg in node.args[1:] for d in (arg if isinstance(arg, (list, tuple)) else [arg])
    )
    return dims in _SWAPS.get(label_of(node.target), [])


def spelled_shuffle(planner: "Planner", first: Node) -> tuple[list[int], Operation] | None:
    """Finds one that starts by splitting the channels into groups, and returns all its nodes."""
    forms, chain = planner.graph.forms, [first]
    while len(chain) < 4 and (reader := planner.only_reader(chain[-1].number)):
        chain.append(reader)
        if len(chain) == 3 and not str(reader.target).endswith("contiguous"):
            break
    if len(chain) < 3 or not all(node.op == "call" and node.number in forms for node in chain):
        return None
    source = next(iter(first.reads), -1)
    if source not in forms:
        return None
    before, split, after = (forms[n].shape for n in (source, first.number, chain[-1].number))
    reshapes = {label_of(node.target) for node in (first, chain[-1])} <= {
        "view",
        "reshape",
        "flatten",
        "unflatten",
    }
    fits = (
        len(split) == 5 and (split[0], *split[3:]) == (before[0], *before[2:]) and after == before
    )
    if not (reshapes and fits and _swaps_groups(chain[1]) and planner.are_fusable(chain)):
        return None
    return [node.number for node in chain], Operation(
        [source], {"groups": split[1]}, kind="shuffle"
    )


class ShuffleRule(Rule):
    kind = "shuffle"
    readers: ClassVar = {"channel_shuffle": _read}
    layer = Cat

    def needs_a_reader(self, step: Step) -> bool:
        return True
