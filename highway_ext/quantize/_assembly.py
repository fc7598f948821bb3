"""Builds the modules that a plan describes, and puts them in the model.

A plan may come from a file, so nothing in it is looked up or run. Its float instructions are copies
of the float model's own nodes, and its 8-bit layers come from a fixed table.
"""

import keyword
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from .._graph.description import from_plain
from .._graph.operations import attribute, inputs_of
from ..int8._prepared import PreparedConv2d
from . import _layers
from ._plan import Instruction, LayerPlan, RegionPlan
from ._program import Program
from ._regions import Region
from ._weights import Weights

AS_IMAGES = (slice(None), slice(None), None, None)
KINDS = frozenset(["conv", *_layers.BY_KIND])


class Converted(NamedTuple):
    region: Region
    plan: RegionPlan
    modules: dict[str, nn.Module]  # the 8-bit layers, by name


def build_layers(region: Region, plan: RegionPlan, weights: Mapping[str, Weights]) -> Converted:
    """A layer that `weights` does not name gets blank weights, for a state dict to fill."""
    modules: dict[str, nn.Module] = {}
    for name, layer in plan.layers.items():
        if layer.kind == "conv":
            modules[name] = _convolution(region, layer, weights.get(name))
        else:
            inputs: Any = layer.inputs
            modules[name] = _layers.BY_KIND[layer.kind](inputs, layer.output, layer.activation)
    return Converted(region, plan, modules)


def _convolution(region: Region, layer: LayerPlan, weights: Weights | None) -> PreparedConv2d:
    options = {name: from_plain(value, [].__getitem__) for name, value in layer.options.items()}
    shape = options.pop("weight_shape")
    if weights is None:
        weights = Weights.blank(shape, region.device_of(region.nodes[layer.node]))
    source: Any = layer.inputs[0]
    options["out_dtype"] = torch.float32
    if output := layer.output:
        options |= {"output_scale": output.scale, "output_zero_point": output.zero_point}
        options["out_dtype"] = output.dtype
    for residual in layer.inputs[1:]:
        options["residual_dtype"] = residual.dtype if residual else torch.float32
        if residual:
            options |= {
                "residual_scale": residual.scale,
                "residual_zero_point": residual.zero_point,
            }
    return PreparedConv2d(
        weights.weight,
        weights.bias,
        input_dtype=source.dtype,
        input_scale=source.scale,
        input_zero_point=source.zero_point,
        weight_scale=weights.scale,
        activation=layer.activation,
        **options,
    )


def _program_of(converted: Converted) -> Program:
    region, graph = converted.region, fx.Graph()
    attributes: dict[str, Any] = dict(converted.modules)
    values: list[fx.Node] = []
    for instruction in converted.plan.program:
        reads = [values[position] for position in instruction.reads]
        if instruction.op == "float":
            node = region.nodes[instruction.target]
            if node.op in ("call_module", "get_attr"):
                attributes[str(node.target)] = attribute(region.module, node.target)
            values.append(_copy(graph, node, reads))
        elif instruction.op == "layer":
            _require_plain_names(instruction, converted.modules)
            options = {k: from_plain(v, values.__getitem__) for k, v in instruction.options.items()}
            values.append(graph.call_module(instruction.target, tuple(reads), options))
        else:
            values.append(_adapt(graph, instruction.op, *reads))
    if values[-1].op != "output":
        raise LookupError("the program has no output")
    for instruction, value in zip(converted.plan.program, values, strict=True):
        if instruction.op == "dtype" and not value.users:
            graph.erase_node(value)
    program = Program(graph, attributes)
    # A name such as "forward" would reach an attribute of the module, and not the layer.
    if any(program.get_submodule(name) is not layer for name, layer in converted.modules.items()):
        raise LookupError("a layer's name is in use")
    return program


def _copy(graph: fx.Graph, node: fx.Node, reads: list[fx.Node]) -> fx.Node:
    if len(reads) != len(inputs_of(node)):
        raise LookupError(f"{node.name} has another number of inputs")
    sources = iter(reads)
    return graph.node_copy(node, lambda _: next(sources))


def _adapt(graph: fx.Graph, op: str, source: fx.Node) -> fx.Node:
    if op == "dtype":
        return graph.call_function(getattr, (source, "dtype"))
    if op == "as_images":
        return graph.call_function(operator.getitem, (source, AS_IMAGES))
    return graph.call_method(op, {"flatten": (source, 1), "contiguous": (source,)}[op])


def _require_plain_names(call: Instruction, modules: Mapping[str, nn.Module]) -> None:
    """fx writes a module's name and a call's keywords into Python source without escaping them."""
    name = call.target
    is_plain = name in modules and name.isprintable() and not {'"', "\\"} & set(name)
    if not is_plain or not all(k.isidentifier() and not keyword.iskeyword(k) for k in call.options):
        raise LookupError(f"{name!r} with {list(call.options)} is not a call of a layer")


def install(model: nn.Module, parts: Sequence[Converted]) -> nn.Module:
    """Puts a Program in each region's place, and returns the model or what has replaced it."""
    for converted in reversed(parts):  # Inner regions come first.
        module, program = converted.region.module, _program_of(converted)
        if module is model:
            return program
        # The forward that calls the module is not traced, and may read its settings.
        settings = {k: v for k, v in vars(module).items() if not hasattr(program, k)}
        vars(program).update({k: v for k, v in settings.items() if not k.startswith("_")})
        # The module is changed in place, since that forward may also hold it in a plain list.
        module.__class__, module.__dict__ = Program, vars(program)
    return model
