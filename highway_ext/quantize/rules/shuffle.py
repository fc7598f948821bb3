"""A channel shuffle: `F.channel_shuffle`, or the reshaping and transposing that spell it out."""

from typing import TYPE_CHECKING, Any, ClassVar

from .._graphs.functions import label_of
from .._graphs.graph import Node
from .._plan import Step
from ._rule import Operation, Rule, dims_given_to, require_known
from .cat import Cat

if TYPE_CHECKING:
    from .._planning import Planner

_SWAPS: dict[str, Any] = {"transpose": [(1, 2), (2, 1)], "permute": [(0, 2, 1, 3, 4)]}


def _read(input: Any, groups: Any) -> Operation:
    require_known("its groups are computed per call", groups)
    return Operation([input], {"groups": groups})


class ShuffleRule(Rule):
    kind = "shuffle"
    readers: ClassVar = {"channel_shuffle": _read}
    layer = Cat

    def spelled(self, planner: "Planner", first: Node) -> tuple[list[int], Operation] | None:
        forms, chain = planner.graph.forms, [first]
        while len(chain) < 4 and (reader := planner.only_reader(chain[-1].number)):
            chain.append(reader)
            if len(chain) == 3 and reader.target != ".contiguous":
                break
        nodes = [node.number for node in chain]
        numbers = [*first.reads[:1], *nodes]
        if len(numbers) < 4 or {node.op for node in chain} != {"call"} or numbers - forms.keys():
            return None
        before, split, *_, after = (forms[number].shape for number in numbers)
        labels = [label_of(node.target) for node in chain]
        is_shuffle = (
            {labels[0], labels[-1]} <= {"view", "reshape", "flatten", "unflatten"}
            and dims_given_to(chain[1]) in _SWAPS.get(labels[1], [])
            and len(before) == 4
            and (split[0], *split[3:]) == (before[0], *before[2:])
            and after == before
        )
        if not (is_shuffle and planner.are_fusable(nodes)):
            return None
        return nodes, Operation(numbers[:1], {"groups": split[1]})

    def needs_a_reader(self, step: Step) -> bool:
        return True
