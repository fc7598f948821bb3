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
        self.graph, self.constants, self._entangled = recording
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
        forms, rank = self.graph.forms, RULES[kind].rank
        if node.number in self._entangled:
            raise Unsupported("its input or output is changed in place under another name")
        if not all(isinstance(x, Ref) and x.number in self._batched for x in operation.inputs):
            raise Unsupported("an operand is a constant")
        operation.kind, operation.inputs = kind, refs_in(operation.inputs)
        for form in map(forms.get, operation.inputs):
            if form is None or len(form.shape) != rank:
                raise Unsupported(f"its input does not have {rank} dimensions")
            if form.dtype not in FLOATS:
                raise Unsupported(f"its input is {form.dtype}")
            if 0 in form.shape:
                raise Unsupported("its input is empty in the first batch")
        if node.number not in forms or forms[node.number].dtype != forms[operation.inputs[0]].dtype:
            raise Unsupported("it changes the dtype")
        if forms.keys() & refs_in(operation.options) or tensors_in(operation.options):
            raise Unsupported("one of its options is a tensor")
        RULES[kind].check([forms[number] for number in operation.inputs], operation)
        return operation


class Planner:
    """Plans a region in the graph's order. `reasons` says why each other node stays float."""

    def __init__(self, recogniser: Recogniser, objection: Objection) -> None:
        self.graph, self._recogniser, self._objection = recogniser.graph, recogniser, objection
        self._readers = self.graph.readers()
        self._steps: dict[int, Step] = {}  # by the value that each gives
        self.reasons: dict[int, str] = {}

    def plan(self) -> RegionPlan:
        taken: set[int] = set()
        for node in self.graph.nodes:
            if node.number in taken or node.is_pure or node.op == "guard":
                continue
            try:
                step = self._step_from(node)
            except Unsupported as reason:
                self.reasons[node.number] = str(reason)
            else:
                self._steps[step.output] = step
                taken.update(step.nodes)
        steps = list(self._steps.values())
        read_by_steps = {number for step in steps for number in step.inputs}
        for step in steps:
            if step.output not in read_by_steps and not RULES[step.kind].keeps_encoding:
                step.writes_float = True
        return RegionPlan(self.graph, steps)

    def is_bytes(self, number: int) -> bool:
        return number in self._steps and not self._steps[number].writes_float

    def kinds_of_readers(self, number: int) -> set[str | None]:
        return {getattr(self._peek(reader), "kind", None) for reader in self._readers[number]}

    def fuse(self, step: Step, kind: str) -> bool:
        """Adds the only reader of the step's output to the step, if it is of that kind."""
        readers = self._readers[step.output]
        operation = self._peek(readers[0]) if len(readers) == 1 else None
        if readers == [] or readers[0] is None or operation is None or operation.kind != kind:
            return False
        others = [number for number in operation.inputs if number != step.output]
        # If the other operand comes later, its own producer may take the sum.
        if len(others) != len(operation.inputs) - 1 or any(n > step.nodes[0] for n in others):
            return False
        step.inputs += others
        step.activation = operation.activation
        step.nodes.append(readers[0].number)
        return True

    def _operation(self, node: Node) -> Operation:
        operation = self._recogniser.operation(node)
        if isinstance(RULES[operation.kind], WeightedRule) and (reason := self._objection(node)):
            raise Unsupported(reason)
        return operation

    def _peek(self, node: Node | None) -> Operation | None:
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

    def _step_from(self, node: Node) -> Step:
        operation = self._operation(node)
        rule, options = RULES[operation.kind], dict(operation.options)
        step = Step(
            operation.kind, [node.number], [*operation.inputs], options, operation.activation
        )
        if isinstance(rule, WeightedRule):
            shape = tuple(rule.filters(options, operation.constants["weight"]).shape)
            if math.prod(shape[1:]) > MAX_DEPTH:
                raise Unsupported("its filters are too deep for int32 sums")
            options["filters"] = shape
        rule.plan(self, step)
        step.writes_float |= not rule.keeps_encoding and self._is_wanted_exact(step.output)
        return step
