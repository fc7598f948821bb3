"""Rewrites a region's graph around its 8-bit steps, converting where float code meets them."""

import operator
from typing import Any

from torch import fx, nn

from .._graph.operations import attribute, is_query
from . import _layers
from ._plan import WEIGHTED, RegionPlan, Step
from ._program import Program
from ._regions import Region

AS_IMAGES = (slice(None), slice(None), None, None)


class _Assembler:
    """Each old node's value may exist in the new graph as floats, as bytes, or as both.

    Floats that come from bytes have the dtype of the floats that those bytes came from, so the
    result follows its input's dtype, and that of any float layers.
    """

    def __init__(self, region: Region, plan: RegionPlan, modules: dict[str, nn.Module]) -> None:
        self.region, self.plan = region, plan
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = dict(modules)
        self.floats: dict[fx.Node, fx.Node] = {}
        self.bytes: dict[fx.Node, fx.Node] = {}
        self.shapes: dict[fx.Node, fx.Node] = {}  # a step's output, for each node that it replaces
        self.dtypes: dict[fx.Node, fx.Node] = {}

    def assemble(self) -> Program:
        starting = {step.nodes[0]: step for step in self.plan.steps}
        for number, node in enumerate(self.region.nodes):
            if number in starting:
                self._add_step(starting[number])
            elif node in self.shapes or node.op == "get_attr":
                continue
            elif is_query(node) and node.args[0] in self.shapes:
                self._add_query(node)
            else:
                self.floats[node] = self._copy(node, self._as_floats)
        for dtype in set(self.dtypes.values()):
            if not dtype.users:
                self.graph.erase_node(dtype)
        return Program(self.graph, self.attributes)

    def _copy(self, node: fx.Node, convert: Any) -> fx.Node:
        if node.op in ("call_module", "get_attr"):
            self.attributes[str(node.target)] = attribute(self.region.module, node.target)
        return self.graph.node_copy(node, convert)

    def _add_query(self, node: fx.Node) -> None:
        subject: Any = node.args[0]
        if node.args[1:] == ("dtype",):
            self.floats[node] = self.dtypes[subject]
        else:
            self.floats[node] = self._copy(node, lambda n: self.shapes.get(n) or self._as_floats(n))

    def _call(self, module: nn.Module, node: fx.Node, source: fx.Node, **options: Any) -> fx.Node:
        name = f"{type(module).__name__.lower()}_{node.name}"
        while hasattr(self.region.module, name):
            name += "_"
        self.attributes[name] = module
        return self.graph.call_module(name, (source,), options)

    def _as_floats(self, node: fx.Node) -> fx.Node:
        if node in self.floats:
            return self.floats[node]
        if node.op == "get_attr":
            self.floats[node] = self._copy(node, None)
            return self.floats[node]
        number = self.region.numbers[node]
        self.floats[node] = self._call(
            _layers.Dequantize([self.plan.encodings[number]], None),
            node,
            self.bytes[node],
            out_dtype=self.dtypes[node],
            channels_last=number in self.plan.channels_last,
        )
        return self.floats[node]

    def _as_bytes(self, node: fx.Node) -> fx.Node:
        if node not in self.bytes:
            floats = self._as_floats(node)
            quantize = _layers.Quantize([], self.plan.encodings[self.region.numbers[node]])
            self.dtypes[node] = self.graph.call_function(getattr, (floats, "dtype"))
            self.bytes[node] = self._call(quantize, node, floats)
        return self.bytes[node]

    def _add_step(self, step: Step) -> None:
        nodes = self.region.nodes
        head, first = nodes[step.nodes[0]], nodes[step.inputs[0]]
        inputs = [
            (self._as_bytes if as_bytes else self._as_floats)(nodes[number])
            for number, as_bytes in self.plan.operands(step)
        ]
        if step.kind == "flatten":
            result = self._copy(head, lambda n: inputs[0] if n is first else self._as_floats(n))
        else:
            options = {} if step.kind in WEIGHTED else self.region.operation(head).options
            options = dict(fx.node.map_arg(options, self._as_floats))
            if step.writes_float:
                options["out_dtype"] = self.dtypes[first]
            if step.kind == "linear":
                inputs = [self.graph.call_function(operator.getitem, (inputs[0], AS_IMAGES))]
            result = self.graph.call_module(step.name, tuple(inputs), options)
        if step.kind == "linear":
            result = self.graph.call_method("flatten", (result, 1))
        elif step.writes_float and step.output not in self.plan.channels_last:
            result = self.graph.call_method("contiguous", (result,))
        (self.floats if step.writes_float else self.bytes)[nodes[step.output]] = result
        for number in step.nodes:
            self.shapes[nodes[number]], self.dtypes[nodes[number]] = result, self.dtypes[first]


def install(
    model: nn.Module, converted: list[tuple[Region, RegionPlan, dict[str, nn.Module]]]
) -> nn.Module:
    """Puts a Program in each region's place, and returns the model or what has replaced it."""
    for region, plan, modules in reversed(converted):  # Inner regions first.
        program = _Assembler(region, plan, modules).assemble()
        if region.module is model:
            return program
        # The forward that calls it is not traced, and may read its settings.
        settings = {k: v for k, v in vars(region.module).items() if not hasattr(program, k)}
        vars(program).update({k: v for k, v in settings.items() if not k.startswith("_")})
        # It is changed in place, since that forward may also hold it in a plain list.
        region.module.__class__, region.module.__dict__ = Program, vars(program)
    return model
