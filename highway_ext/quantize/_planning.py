"""Decides which of a region's nodes become 8-bit steps, and what each step fuses."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._core.models import tensors_in
from ..int8._arguments import FLOATS
from ._graphs.functions import label_of
from ._graphs.graph import Node
from ._graphs.templates import Instance, Ref, mapped, refs_in
from ._plan import RegionPlan, Step
from ._recording.recorder import Recording
from ._weights import MAX_DEPTH
from .rules import RULES, Operation, Unsupported, WeightedRule

# Given the node of a layer with weights, it returns the reason to leave that in float, or None.
Objection = Callable[[Node], str | None]


def _readers_for(target: str) -> list[tuple[str, Callable[..., Operation]]]:
    label = label_of(target) if not target.startswith("number.") else ""
    return [
        (kind, read)
        for kind, rule in RULES.items()
        for labels, read in rule.readers.items()
        if label in labels.split()
    ]


def _sizes_as_tuples(value: Any) -> Any:
    return value.items if isinstance(value, Instance) else value


class Recogniser:
    """Says which operation each node of a recording is. The answers serve every plan."""

    def __init__(self, recording: Recording) -> None:
        self.graph, self.constants, self.entangled = recording
        self.nodes = {node.number: node for node in self.graph.nodes}
        self._found: dict[int, Operation | str] = {}
        # Calibration on one image at a time would hide that any other tensor broadcasts.
        self._batched = set(refs_in((self.graph.scope.args, self.graph.scope.kwargs)))
        for node in self.graph.nodes:
            if not node.is_query and self._batched.intersection(node.reads):
                self._batched.update(refs_in(node.result))

    def operation(self, node: Node) -> Operation:
        if node.number not in self._found:
            try:
                self._found[node.number] = self._recognise(node)
            except Unsupported as reason:
                self._found[node.number] = str(reason)
        if isinstance(found := self._found[node.number], str):
            raise Unsupported(found)
        return found

    def _recognise(self, node: Node) -> Operation:
        failure = Unsupported("it has no 8-bit form")
        readers = _readers_for(node.target) if node.op == "call" else []
        args, kwargs = mapped(
            (node.args, node.kwargs), lambda ref: self.constants.get(ref.number, ref)
        )
        for kind, read in readers:
            try:
                named = {name: _sizes_as_tuples(value) for name, value in kwargs.items()}
                operation = read(*map(_sizes_as_tuples, args), **named)
                return self._checked(node, kind, operation)
            except TypeError:
                failure = Unsupported("it is called with options that have no 8-bit form")
            except Unsupported as reason:
                failure = reason
        raise failure

    def _checked(self, node: Node, kind: str, operation: Operation) -> Operation:
        forms, ranks, results = self.graph.forms, RULES[kind].ranks, refs_in(node.result)
        if not self.entangled.isdisjoint([node.number, *results]):
            raise Unsupported("its input or output is changed in place under another name")
        if not all(isinstance(x, Ref) and x.number in self._batched for x in operation.inputs):
            raise Unsupported("an operand is a constant")
        operation.kind, operation.inputs = kind, refs_in(operation.inputs)
        for form in map(forms.get, operation.inputs):
            if form is None or len(form.shape) not in ranks:
                raise Unsupported(
                    f"its input does not have {' or '.join(map(str, ranks))} dimensions"
                )
            if form.dtype not in FLOATS:
                raise Unsupported(f"its input is {form.dtype}")
            if 0 in form.shape:
                raise Unsupported("its input is empty in the first batch")
        dtypes = {forms[n].dtype if n in forms else None for n in results}
        if dtypes != {forms[operation.inputs[0]].dtype}:
            raise Unsupported("it changes the dtype")
        if forms.keys() & refs_in(operation.options) or tensors_in(operation.options):
            raise Unsupported("one of its options is a tensor")
        operation.results = results
        RULES[kind].check(forms, operation)
        return operation


class Planner:
    """Plans a region in the graph's order. `reasons` says why each other node stays float."""

    def __init__(self, recogniser: Recogniser, objection: Objection) -> None:
        self.graph, self._recogniser, self._objection = recogniser.graph, recogniser, objection
        self._readers = self.graph.readers()
        self._steps: dict[int, Step] = {}  # by the value that each gives
        self._tokens: dict[int, bool] = {}  # whether each of the steps' tensors is one of tokens
        self._dropped: set[int] = set()
        self.reasons: dict[int, str] = {}

    def plan(self) -> RegionPlan:
        """A step that pays only if another reads it is dropped if none does."""
        while True:
            steps = self._tried()
            read = {n for step in steps for n in RULES[step.kind].step_inputs(step)}
            idle = [
                s for s in steps if RULES[s.kind].needs_a_reader(s) and read.isdisjoint(s.outputs)
            ]
            if not idle:
                break
            self._dropped.update(step.nodes[0] for step in idle)
        for step in steps:
            if step.output not in read and not RULES[step.kind].keeps_encoding:
                step.writes_float = True
        return RegionPlan(self.graph, steps)

    def _tried(self) -> list[Step]:
        steps: list[Step] = []
        taken: set[int] = set()
        self._steps, self._tokens, self.reasons = {}, {}, {}
        for node in self.graph.nodes:
            if node.number in taken or node.is_pure or node.op == "guard":
                continue
            try:
                step = self._step_from(node)
            except Unsupported as reason:
                self.reasons[node.number] = str(reason)
            else:
                steps.append(step)
                taken.update(step.nodes)
                self._steps |= dict.fromkeys(step.outputs, step)
                self._tokens |= dict.fromkeys([*step.inputs, *step.outputs], step.has_tokens)
        return steps

    def is_bytes(self, number: int) -> bool:
        return number in self._steps and not self._steps[number].writes_float

    def is_quantized(self, number: int) -> bool:
        """Whether the value is 8-bit already, or an earlier step reads it as such."""
        steps = self._steps.values()
        return self.is_bytes(number) or any(number in RULES[s.kind].byte_inputs(s) for s in steps)

    def kinds_of_readers(self, number: int) -> set[str | None]:
        return {getattr(self.peek(reader), "kind", None) for reader in self._readers[number]}

    def only_reader(self, number: int) -> Node | None:
        readers = self._readers[number]
        return readers[0] if len(readers) == 1 else None

    def following(self, number: int, kind: str) -> tuple[list[int], Operation] | None:
        """Returns the only calls that read the value and their operation, if it is of that kind."""
        readers = self._readers[number]
        if not readers or readers[0] is None:
            return None
        found = RULES[kind].spelled(self, readers[0])
        if not found and (operation := self.peek(readers[0])) and operation.kind == kind:
            found = [readers[0].number], operation
        is_alone = found and all(reader and reader.number in found[0] for reader in readers)
        return found if is_alone else None

    def are_fusable(self, numbers: list[int]) -> bool:
        """Whether nothing changes the nodes' results in place, or asks about any but the last's."""
        asked = {node.reads[0] for node in self.graph.nodes if node.is_query}
        return asked.isdisjoint(numbers[:-1]) and self._recogniser.entangled.isdisjoint(numbers)

    def fuse(
        self, step: Step, kind: str, suits: Callable[[Operation], Any] = bool
    ) -> Operation | None:
        """Adds the only reader of the step's output to it, if that is of the kind and `suits`."""
        nodes, operation = self.following(step.output, kind) or ([], None)
        if operation is None or not suits(operation):
            return None
        others = [number for number in operation.inputs if number != step.output]
        # If the other operand comes later, its own producer may take the sum.
        if len(others) != len(operation.inputs) - 1 or any(n > step.nodes[0] for n in others):
            return None
        if not self._agree(others, step.has_tokens):
            return None
        step.inputs += others
        step.nodes += nodes
        if operation.activation:
            step.activation = operation.activation
            step.options |= operation.options
        return operation

    def _agree(self, numbers: list[int], has_tokens: bool) -> bool:
        """Whether other steps find the channels of these tensors in the same dimension."""
        return all(self._tokens.get(number, has_tokens) == has_tokens for number in numbers)

    def _operation(self, node: Node) -> Operation:
        operation = self._recogniser.operation(node)
        if isinstance(RULES[operation.kind], WeightedRule) and (reason := self._objection(node)):
            raise Unsupported(reason)
        return operation

    def peek(self, node: Node | None) -> Operation | None:
        with suppress(Unsupported):
            return None if node is None else self._operation(node)
        return None

    def _is_wanted_exact(self, number: int) -> bool:
        """Whether a layer that is float on purpose reads the value, or what is picked from it."""
        for reader in filter(None, self._readers[number]):
            with suppress(Unsupported):
                rule = RULES[self._recogniser.operation(reader).kind]
                if isinstance(rule, WeightedRule) and self._objection(reader):
                    return True
                if rule.keeps_encoding and self._is_wanted_exact(reader.number):
                    return True
        return False

    def _starting_at(self, node: Node) -> tuple[list[int], Operation]:
        for kind, rule in RULES.items():
            if found := rule.spelled(self, node):
                found[1].kind = kind
                return found
        return [node.number], self._operation(node)

    def _step_from(self, node: Node) -> Step:
        nodes, operation = self._starting_at(node)
        if node.number in self._dropped:
            raise Unsupported("only float code reads it")
        rule, options = RULES[operation.kind], dict(operation.options)
        step = Step(operation.kind, nodes, [*operation.inputs], options, operation.activation)
        if isinstance(rule, WeightedRule):
            shape = tuple(rule.filters(options, operation.constants["weight"]).shape)
            if math.prod(shape[1:]) > MAX_DEPTH:
                raise Unsupported("its filters are too deep for int32 sums")
            options["filters"] = shape
        if not self._agree(step.inputs, step.has_tokens):
            raise Unsupported("another layer finds the channels of its input in another dimension")
        rule.plan(self, step, operation)
        step.writes_float |= not rule.keeps_encoding and self._is_wanted_exact(step.output)
        return step
