"""Decides which of a region's nodes become 8-bit steps, and what each step fuses."""

from contextlib import suppress

from torch import fx

from .._graph.description import to_plain
from .._graph.operations import Operation, Unsupported, label_of, readers_of
from ..int8._arguments import FLOATS
from ._plan import TRANSPARENT, WEIGHTED, RegionPlan, Step
from ._regions import Region
from ._watching import Survey
from ._weights import MAX_DEPTH
from ._wiring import Options

_ACTIVATIONS = ("relu", "relu6")


class Planner:
    """Plans a region in the graph's order. `reasons` says why each other node stays float."""

    def __init__(self, region: Region, survey: Survey) -> None:
        self.region, self.forms = region, survey.forms
        self.entangled = survey.entangled()
        self.steps: dict[fx.Node, Step] = {}  # by the node whose value each gives
        self.reasons: dict[fx.Node, str] = {}
        self.batched = set(region.nodes[: region.arity])  # the nodes that the inputs' values reach
        for node in region.nodes:
            if node in self.batched:
                self.batched.update(readers_of(node))

    def plan(self) -> RegionPlan:
        region, taken = self.region, set()
        for number, node in enumerate(region.nodes):
            if number in taken or not node.op.startswith("call"):
                continue
            try:
                step = self._step_from(node)
            except Unsupported as reason:
                self.reasons[node] = str(reason)
            else:
                self.steps[region.nodes[step.output]] = step
                taken.update(step.nodes)
        steps = list(self.steps.values())
        self._choose_float_outputs(steps)
        self._name(steps)
        last = [step.output for node, step in self.steps.items() if self.forms[node].channels_last]
        description, leaves = region.description(), region.leaves()
        return RegionPlan(region.path, region.arity, description, steps, last, leaves=leaves)

    def options(self) -> Options:
        """Returns the options of each step's first layer, in plain form."""
        region, options = self.region, {}
        for step in self.steps.values():
            own = region.operation(region.nodes[step.nodes[0]]).options
            options[step.nodes[0]] = {k: to_plain(v, region.numbers) for k, v in own.items()}
        return options

    def left_float(self) -> list[list[str]]:
        """Returns the name, class or function, and reason of each layer that stays float."""
        region = self.region
        return [
            [region.qualified(region.name_of(node)), label_of(node, region.module), reason]
            for node, reason in self.reasons.items()
            if node in self.forms or node.op == "call_module"
        ]

    def _operation(self, node: fx.Node) -> Operation:
        operation = self.region.operation(node)
        if node in self.entangled:
            raise Unsupported("its input or output is changed in place under another name")
        # Calibration on one image at a time would hide that such an operand broadcasts.
        if not self.batched.issuperset(operation.inputs):
            raise Unsupported("an operand is a constant")
        forms = [self.forms.get(tensor) for tensor in operation.inputs]
        rank = 2 if operation.kind == "linear" else 4
        for form in forms:
            if form is None or len(form.shape) != rank:
                raise Unsupported(f"its input does not have {rank} dimensions")
            if form.dtype not in FLOATS:
                raise Unsupported(f"its input is {form.dtype}")
            if 0 in form.shape:
                raise Unsupported("its input is empty in the first batch")
        if operation.kind == "add" and forms[0].shape != forms[1].shape:  # type: ignore[union-attr]
            raise Unsupported("it broadcasts")
        return operation

    def _peek(self, node: fx.Node) -> Operation | None:
        with suppress(Unsupported):
            return self._operation(node)
        return None

    def _kinds_of_readers(self, node: fx.Node) -> set[str | None]:
        return {getattr(self._peek(reader), "kind", None) for reader in readers_of(node)}

    def _is_bytes(self, node: fx.Node) -> bool:
        return node in self.steps and self.steps[node].kind != "linear"

    def _step_from(self, node: fx.Node) -> Step:
        operation, numbers = self._operation(node), self.region.numbers
        kind, sources = operation.kind, operation.inputs
        step = Step(kind, [numbers[node]], [numbers[source] for source in sources])
        if kind in WEIGHTED and operation.options["weight"][0].numel() > MAX_DEPTH:
            raise Unsupported("its filters are too deep for int32 sums")
        if kind == "conv":
            self._fuse(step, "batch_norm")
            self._fuse(step, "add")
            self._fuse(step, *_ACTIVATIONS)
            return step
        if kind == "batch_norm":
            raise Unsupported("it is not the only reader of an int8 convolution")
        # An input that a convolution would quantize anyway may as well be joined as bytes.
        suffices = any if kind == "cat" and self._kinds_of_readers(node) == {"conv"} else all
        if not suffices(map(self._is_bytes, sources)):
            raise Unsupported("its input is float")
        if kind == "flatten":
            shape = self.forms[sources[0]].shape
            if shape[2:] != (1, 1) or self._kinds_of_readers(node) != {"linear"}:
                raise Unsupported("it does not lead from global pooling to Linear layers alone")
            if self.forms[node].shape != shape[:2]:
                raise Unsupported("it does not keep the batch")
        if kind == "add":
            self._fuse(step, *_ACTIVATIONS)
        if kind in _ACTIVATIONS:
            step.activation = kind
        if kind == "add" or kind in _ACTIVATIONS:
            step.kind = "requantize"
        return step

    def _fuse(self, step: Step, *kinds: str) -> None:
        """Adds the only reader of the step's output to the step, if it is of one of `kinds`."""
        nodes, numbers = self.region.nodes, self.region.numbers
        output = nodes[step.output]
        readers = readers_of(output)
        operation = self._peek(readers[0]) if len(readers) == 1 else None
        if operation is None or operation.kind not in kinds:
            return
        if operation.kind == "add":
            earlier = [numbers[x] for x in operation.inputs if numbers[x] < step.nodes[0]]
            if not earlier:
                return  # The other operand comes later, so its producer may take the sum.
            step.inputs += earlier
        elif operation.kind in _ACTIVATIONS:
            step.activation = operation.kind
        step.nodes.append(numbers[readers[0]])

    def _choose_float_outputs(self, steps: list[Step]) -> None:
        read_by_steps = {number for step in steps for number in step.inputs}
        for step in steps:
            unread = step.output not in read_by_steps and step.kind not in TRANSPARENT
            step.writes_float = step.kind == "linear" or unread

    def _name(self, steps: list[Step]) -> None:
        """Each step takes the name of its float module, with a number if that is in use."""
        region = self.region
        replaced = {region.nodes[n] for step in steps if step.kind != "flatten" for n in step.nodes}
        used = {
            str(node.target)
            for node in region.nodes
            if (node.op == "call_module" and node not in replaced)
            or (node.op == "get_attr" and not replaced.issuperset(node.users))
        }
        stems = [region.name_of(region.nodes[step.nodes[0]]) for step in steps]
        # Modules are named first, since users know their names.
        for step in sorted(steps, key=lambda s: region.nodes[s.nodes[0]].op != "call_module"):
            head = region.nodes[step.nodes[0]]
            stem = region.name_of(head)
            if step.kind in WEIGHTED and head.op != "call_module":
                # If a module does nothing but call this function, the step takes its name.
                caller = stem.rpartition(".")[0]
                if sum(name.startswith(f"{caller}.") for name in [*stems, *used]) == 1:
                    stem = caller
            step.name = stem
            if step.kind == "flatten":
                continue
            count = 0
            while any(f"{name}.".startswith(f"{step.name}.") for name in used):
                count += 1
                step.name = f"{stem}_{count}"
            used.add(step.name)
