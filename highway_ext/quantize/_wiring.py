"""Writes a region's 8-bit layers and its program, converting where float code meets 8-bit code."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from .._graph.description import from_plain, to_plain
from .._graph.operations import inputs_of, is_query
from ._plan import WEIGHTED, Instruction, LayerPlan, RegionPlan, Step
from ._regions import Region

Options = Mapping[int, dict[str, Any]]  # each step's, in plain form, by the step's first node


def wire(region: Region, plan: RegionPlan, options: Options) -> None:
    """Fills in the plan's `layers` and `program`, from its steps and encodings."""
    _Wiring(region, plan, options).write()


class _Wiring:
    """A float node's value may exist in the program as floats, as bytes, or as both.

    Floats that come from bytes have the dtype of the floats that those bytes came from, so the
    result follows its input's dtype, and that of any float layers.
    """

    def __init__(self, region: Region, plan: RegionPlan, options: Options) -> None:
        self.region, self.plan, self.options = region, plan, options
        # Each of these maps a float node to the position of an instruction.
        self.floats: dict[fx.Node, int] = {}
        self.bytes: dict[fx.Node, int] = {}
        self.shapes: dict[fx.Node, int] = {}  # a step's output, for each node that it replaces
        self.dtypes: dict[fx.Node, int] = {}

    def write(self) -> None:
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

    def _add(self, instruction: Instruction) -> int:
        self.plan.program.append(instruction)
        return len(self.plan.program) - 1

    def _copy(self, node: fx.Node, source_of: Callable[[fx.Node], int]) -> int:
        reads = [source_of(each) for each in inputs_of(node)]
        return self._add(Instruction("float", reads, self.region.numbers[node]))

    def _add_query(self, node: fx.Node) -> None:
        subject: Any = node.args[0]
        if node.args[1:] == ("dtype",):
            self.floats[node] = self.dtypes[subject]
        else:
            self.floats[node] = self._copy(
                node, lambda n: self.shapes[n] if n in self.shapes else self._as_floats(n)
            )

    def _add_conversion(self, layer: LayerPlan, source: int, **options: Any) -> int:
        name = f"{layer.kind}_{self.region.nodes[layer.node].name}"
        while hasattr(self.region.module, name):
            name += "_"
        self.plan.layers[name] = layer
        return self._add(Instruction("layer", [source], name, options))

    def _as_floats(self, node: fx.Node) -> int:
        if node not in self.floats and node.op == "get_attr":
            self.floats[node] = self._copy(node, self._as_floats)
        elif node not in self.floats:
            number = self.region.numbers[node]
            self.floats[node] = self._add_conversion(
                LayerPlan("dequantize", number, [self.plan.encodings[number]], None),
                self.bytes[node],
                out_dtype={"node": self.dtypes[node]},
                channels_last=number in self.plan.channels_last,
            )
        return self.floats[node]

    def _as_bytes(self, node: fx.Node) -> int:
        if node not in self.bytes:
            floats, number = self._as_floats(node), self.region.numbers[node]
            self.dtypes[node] = self._add(Instruction("dtype", [floats]))
            layer = LayerPlan("quantize", number, [], self.plan.encodings[number])
            self.bytes[node] = self._add_conversion(layer, floats)
        return self.bytes[node]

    def _add_step(self, step: Step) -> None:
        nodes = self.region.nodes
        head, first = nodes[step.nodes[0]], nodes[step.inputs[0]]
        inputs = [
            (self._as_bytes if operand.is_8_bit else self._as_floats)(nodes[operand.node])
            for operand in self.plan.operands(step)
        ]
        if step.kind == "flatten":
            result = self._copy(head, lambda n: inputs[0] if n is first else self._as_floats(n))
        else:
            result = self._add_layer(step, inputs, self.dtypes[first])
        if step.kind == "linear":
            result = self._add(Instruction("flatten", [result]))
        elif step.writes_float and step.output not in self.plan.channels_last:
            result = self._add(Instruction("contiguous", [result]))
        (self.floats if step.writes_float else self.bytes)[nodes[step.output]] = result
        for number in step.nodes:
            self.shapes[nodes[number]], self.dtypes[nodes[number]] = result, self.dtypes[first]

    def _add_layer(self, step: Step, inputs: list[int], dtype: int) -> int:
        """A layer with weights takes its options when it is built, and any other at each call."""
        encodings, options = self.plan.encodings, self.options[step.nodes[0]]
        layer = self.plan.layers[step.name] = LayerPlan(
            kind="conv" if step.kind in WEIGHTED else step.kind,
            node=step.nodes[0],
            inputs=[encodings[o.node] if o.is_8_bit else None for o in self.plan.operands(step)],
            output=None if step.writes_float else encodings[step.output],
            activation=step.activation,
        )
        keywords = {}
        if step.kind in WEIGHTED:
            layer.options = {k: v for k, v in options.items() if k not in ("weight", "bias")}
            layer.options["weight_shape"] = options["weight"]["shape"]
        else:
            keywords = {name: self._rewired(value) for name, value in options.items()}
        if step.writes_float:
            keywords["out_dtype"] = {"node": dtype}
        if step.kind == "linear":
            inputs = [self._add(Instruction("as_images", inputs))]
        return self._add(Instruction("layer", inputs, step.name, keywords))

    def _rewired(self, option: Any) -> Any:
        """Makes an option that is computed at run time name an instruction, not a float node."""
        value = from_plain(option, self.region.nodes.__getitem__)
        fx.node.map_arg(value, self._as_floats)
        return to_plain(value, self.floats)
