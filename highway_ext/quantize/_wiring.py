"""Writes a program: a graph with the 8-bit steps, and crossings where they meet float code."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from ..int8._layers import Encoding
from ._graphs.graph import Graph, Node, Scope, is_within, joined, rewritten
from ._graphs.layouts import forgiving
from ._graphs.templates import Ref, mapped, refs_in
from ._layers import AsImages, Dequantize, FindNan, Layer, Quantize, RestoreNan
from ._layouts import Layouts
from ._plan import RegionPlan, Step
from .rules import RULES, WeightedRule

_FIRST_NUMBER = 1 << 30  # of the nodes that wiring adds


class Unwirable(Exception):
    """A part of a region cannot run without the rest."""


class Wiring:
    """A float value may exist in the program as floats, as bytes, or as both.

    Floats that come from bytes have the dtype of the floats that those bytes came from, so the
    result follows its input's dtype, and that of any float layers.

    Bytes cannot hold NaN. So where the inputs' values are first quantized, the program notes which
    images hold one, and it puts NaN back into whatever comes from them and leaves the program.
    """

    def __init__(self, plan: RegionPlan, graph: Graph) -> None:
        """`graph` is the plan's own, or a part of it."""
        self.plan, self._graph, self._scope = plan, graph, graph.scope
        self._originals = {node.number: node for node in graph.nodes}
        self._steps = [step for step in plan.steps if any(n in self._scope for n in step.nodes)]
        self._nodes: list[Node] = []
        self._early: set[int] = set()  # the nodes that a step has needed ahead of their place
        self._numbers = count(_FIRST_NUMBER)
        # Each of these is by the number of a float value.
        self._floats: dict[int, Ref] = {}
        self._bytes: dict[int, Ref] = {}
        self._shapes: dict[int, Ref] = {}  # a step's output, for each node that it replaces
        self._dtypes: dict[int, Ref] = {}
        self._lost: dict[int, frozenset[int]] = {}  # the values whose NaN it would have held
        self._found: dict[int, Ref] = {}  # the results of FindNan
        self._raw = set(refs_in((self._scope.args, self._scope.kwargs)))  # These may hold NaN.
        self._written = plan.byte_outputs()
        self._tokens, self._layouts = plan.tokens(), Layouts(graph, self._steps)
        self.crossings = Counter[str]()

    def program(self) -> Graph:
        if self._graph is not self.plan.graph and not all(map(self._is_inside, self._steps)):
            raise Unwirable
        starting = {step.nodes[0]: step for step in self._steps}
        for node in self._graph.nodes:
            if node.number in starting:
                self._add_step(starting[node.number])
            elif node.is_query and node.reads[0] in self._shapes:
                self._add_query(node)
            elif node.number not in self._shapes and node.number not in self._early:
                self._add_float(node)
        own = self._scope
        scope = Scope(own.path, own.first, own.end, own.args, own.kwargs)
        scope.output = mapped(own.output, self._with_nan)
        return Graph(self._nodes, [scope], self._graph.forms)

    def _is_inside(self, step: Step) -> bool:
        """Whether all its nodes, the memory that they change and its layer are this part's own."""
        nodes = [self._originals.get(number) for number in step.nodes]
        has_nodes = all(node and all(c in self._scope for c in node.changes) for node in nodes)
        is_weighted = isinstance(RULES[step.kind], WeightedRule)
        return has_nodes and (not is_weighted or is_within(step.name, self._scope.path))

    def call(self, target: Any, *args: Any, is_ours: bool = False, **kwargs: Any) -> Ref:
        """Adds a call. The keywords may hold the float graph's sizes.

        It `is_ours` if it runs no kernel but the int8 operators'. An 8-bit layer always is.
        """
        return self._add("call", target, args, kwargs, is_ours=is_ours or isinstance(target, Layer))

    def call_module(self, path: str, *args: Any, **kwargs: Any) -> Ref:
        return self._add("module", path, args, kwargs, is_ours=True)

    def call_on_images(self, step: Step, inputs: list[Ref], **output: Any) -> Ref:
        """Calls the layer of a step whose tensors are not images."""
        images = [self.call(AsImages(), each, step.has_tokens, is_ours=True) for each in inputs]
        result = self.call_module(step.name, *images, **output)
        return self.call(AsImages(), result, step.has_tokens, inputs[0], is_ours=True)

    def repeat(self, number: int, subject: Ref) -> Ref:
        """Adds one of the float graph's views, with `subject` in the place of its tensor."""
        node = self._originals[number]
        first = node.reads[0]
        node = rewritten(node, lambda ref: subject if ref.number == first else ref)
        return self._add("call", node.target, node.args, node.kwargs, is_ours=True)

    def arguments_of(self, number: int, read: Callable[..., dict[str, Any]]) -> dict[str, Any]:
        """Gives `read` a node's arguments, and computes now the constants that it returns."""
        node = self._originals[number]
        arguments = read(*node.args, **node.kwargs)
        self._add_early(refs_in(arguments))
        return arguments

    def _add_early(self, numbers: list[int]) -> None:
        added = {node.number for node in self._nodes}
        for node in self._graph.nodes:
            if node.number not in added and not {*numbers}.isdisjoint(refs_in(node.result)):
                self._add_early(node.reads)
                self._early.add(node.number)
                self._nodes.append(node)

    def encoding_of(self, step: Step) -> Encoding | None:
        return None if step.writes_float else self.plan.encodings[step.output]

    def _add(self, op: str, target: Any, args: Any, kwargs: Any, **flags: Any) -> Ref:
        result = Ref(next(self._numbers))
        self._nodes.append(Node(result.number, op, target, args, kwargs, result, **flags))
        return result

    def _part(self, whole: Ref, place: int) -> Ref:
        return self._add("call", ".__getitem__", (whole, place), {}, is_pure=True, is_ours=True)

    def _laid_out(self, number: int, floats: Ref) -> Ref:
        """Gives the floats the layout that the value had, if anything depends on it."""
        if number not in self._layouts.restored:
            return floats
        last = self._graph.forms[number].channels_last
        options: dict[str, Any] = {"memory_format": torch.channels_last} if last else {}
        return self.call(".contiguous", floats, **options)

    def _add_query(self, node: Node) -> None:
        subject = node.reads[0]
        if node.target == ".dtype":
            self._floats[node.number] = self._dtypes[subject]
        else:
            self._nodes.append(rewritten(node, lambda ref: self._shapes.get(ref.number, ref)))

    def _add_float(self, node: Node) -> None:
        results, forms = refs_in(node.result), self._graph.forms
        tensors = [forms[number] for number in results if number in forms]
        hides_nan = node.is_opaque or not all(form.dtype.is_floating_point for form in tensors)
        added = rewritten(node, self._with_nan if hides_nan else self._as_floats)
        if node.op == "call" and self._layouts.loose.intersection(node.reads[:1]):
            added = replace(added, target=forgiving(node.target))
        self._nodes.append(added)
        for number in sorted(self._layouts.restored.intersection(results)):
            self._floats[number] = self._laid_out(number, Ref(number))
        if tensors:
            lost = frozenset[int]().union(*(self._lost.get(number, ()) for number in node.reads))
            self._lost |= dict.fromkeys(results, lost)
            if node.is_opaque or self._raw.intersection(node.reads):
                self._raw.update(results)

    def _with_nan(self, ref: Ref) -> Ref:
        number, forms = ref.number, self._graph.forms
        result = self._as_floats(ref)
        if sources := self._lost.pop(number, None):
            for source in sorted(sources):
                has_rows = forms[number].shape[:1] == forms[source].shape[:1]
                result = self.call(RestoreNan(), result, self._found[source], has_rows)
            self._floats[number] = result
            self._lost[number] = sources if number in self._bytes else frozenset()
            self._raw.add(number)
        return result

    def _gain_of(self, number: int) -> Ref | None:
        """Fetches a tensor's gains from a layer that reads or writes one with the same."""
        gains = self.plan.gains
        if number not in gains:
            return None
        for step in self._steps:
            for name, other in ("input_gain", step.inputs[0]), ("output_gain", step.output):
                if isinstance(RULES[step.kind], WeightedRule) and gains.get(other) == gains[number]:
                    return self._add("tensor", joined(step.name, name), (), {})
        raise Unwirable

    def _as_floats(self, ref: Ref) -> Ref:
        number = ref.number
        if number in self._shapes and number not in self._floats:
            layer, dtype = Dequantize([self.plan.encodings[number]], None), self._dtypes[number]
            last = self._graph.forms[number].channels_last or number not in self._layouts.restored
            floats = self.call(
                layer,
                self._bytes[number],
                out_dtype=dtype,
                channels_last=last,
                tokens=number in self._tokens,
            )
            if gain := self._gain_of(number):
                floats = self.call(".div_", floats, gain)
            self._floats[number] = floats
            self.crossings["out"] += 1
        return self._floats.get(number, ref)

    def _may_hold_nan(self, number: int) -> bool:
        return number in self._raw and number not in self._found and number not in self._bytes

    def _as_bytes(self, number: int) -> Ref:
        if number not in self._bytes:
            floats, finds_nan = self._as_floats(Ref(number)), self._may_hold_nan(number)
            self._dtypes[number] = self._add("call", ".dtype", (floats,), {}, is_pure=True)
            if gain := self._gain_of(number):
                floats = self.call(".mul", floats, gain)
            layer = Quantize([], self.plan.encodings[number])
            result = self.call(layer, floats, tokens=number in self._tokens, finds_nan=finds_nan)
            if finds_nan:
                result, self._found[number] = self._part(result, 0), self._part(result, 1)
            self._bytes[number] = result
            self.crossings["in"] += 1
        return self._bytes[number]

    def _input_of(self, step: Step, place: int) -> Ref:
        rule, number = RULES[step.kind], step.inputs[place]
        is_operand = number in rule.step_inputs(step)
        is_required = number in rule.byte_inputs(step) and (
            place == 0 or not isinstance(rule, WeightedRule)
        )
        if is_required or (is_operand and number in self._written):
            return self._as_bytes(number)
        floats = self._as_floats(Ref(number))
        if self._may_hold_nan(number):
            self._found[number] = self._add("call", FindNan(), (floats,), {}, is_pure=True)
        gain = self._gain_of(step.output) if is_operand else None
        return self.call(".mul", floats, gain) if gain else floats

    def _add_step(self, step: Step) -> None:
        inputs = [self._input_of(step, place) for place in range(len(step.inputs))]
        dtype = self._dtypes.get(step.inputs[0]) or self._add(
            "call", ".dtype", (inputs[0],), {}, is_pure=True
        )
        output = {"out_dtype": dtype} if step.writes_float else {}
        result = RULES[step.kind].wire(self, step, inputs, **output)
        if step.writes_float:
            self.crossings["out"] += 1
            if gain := self._gain_of(step.output):
                result = self.call(".div_", result, gain)
            result = self._laid_out(step.output, result)
        results = result if isinstance(result, list) else [result]
        for number in step.nodes:
            self._shapes[number], self._dtypes[number] = results[0], dtype
        lost = [self._lost.get(n, frozenset()) | ({n} & self._found.keys()) for n in step.inputs]
        for number, own in zip(step.outputs, results, strict=True):
            (self._floats if step.writes_float else self._bytes)[number] = own
            self._shapes[number], self._dtypes[number] = own, dtype
            self._lost[number] = frozenset[int]().union(*lost)
