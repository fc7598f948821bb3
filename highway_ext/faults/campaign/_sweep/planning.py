"""Picks, for each activation, the quickest step that gives the bits of one image run alone."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ...._core.models import tensors_in
from ...._graph import in_place, operations
from ...._graph.marks import Leaf
from ....conv._module import InstrumentableConv2d
from ..._table import NO_FAULTS, Target
from .._crashes import may_be_a_crash
from .graph import Graph
from .steps import (
    Call,
    Convolution,
    MaxPool,
    Pointwise,
    Step,
    Whole,
    is_one_kernel,
    is_planar,
    pooling_window,
)
from .versions import Clean, Patches, bytes_of

# Pointwise operations, by their names in lower case and without underscores.
_ACTIVATIONS = {"relu", "relu6", "leakyrelu", "prelu", "hardtanh", "hardswish", "hardsigmoid"}
_ACTIVATIONS |= {"clamp", "clip", "clampmin", "clampmax"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "neg", "abs", "maximum", "minimum"}
# On a CPU these round differently at the ragged end of a tensor, so where a pixel lies matters.
_TRANSCENDENTAL = {"silu", "gelu", "elu", "selu", "celu", "mish", "softplus", "sigmoid", "tanh"}
# These only move values.
_MOVES = {"view", "reshape", "flatten", "unflatten", "permute", "transpose", "contiguous"}
_MOVES |= {"squeeze", "unsqueeze", "getitem", "identity", "dropout", "dropout2d"}
_MOVES |= {"unbind", "chunk", "split"}

_MOST_UNPADDED_VALUES = 2**29
_MOST_ROWS = 1024  # in a chunk of whole images
_TRIED_VALUES, _MOST_TRIES = 512, 32
_CHUNK_VALUES = {"cuda": 2**25, "cpu": 2**18}


def _recognised(graph: Graph, node: fx.Node) -> operations.Operation:
    with contextlib.suppress(operations.Unsupported):
        return operations.recognise(node, graph.root)
    return operations.Operation("", [])


def _is_plain_convolution(module: nn.Module | None) -> bool:
    return type(module) is InstrumentableConv2d and module.padding_mode == "zeros"


def _has_only_pointwise_hooks(module: nn.Module | None) -> bool:
    if module is None:
        return True
    marks = (hasattr(type(hook), "_clamps_each_value") for hook in module._forward_hooks.values())
    return not module._forward_pre_hooks and all(marks)


def _is_same_at_every_pixel(graph: Graph, node: fx.Node) -> bool:
    """Whether an argument that is not an activation has one value for all pixels."""
    value = graph.samples[node]
    varies = isinstance(value, Tensor) and any(size != 1 for size in value.shape[-2:])
    return not graph.sources[node] and not varies


def _torchs_name(graph: Graph, node: fx.Node) -> str | None:
    module = graph.module_of(node)
    origin = getattr(node.target if module is None else type(module), "__module__", None) or "torch"
    is_assignment = node.target in (in_place.add, in_place.sub, in_place.mul, in_place.div)
    if origin.split(".")[0] not in ("torch", "_operator") and not is_assignment:
        return None
    return operations.label_of(node, graph.root).lower().replace("_", "")


def _masking_on(sample: Tensor) -> set[str]:
    return _ACTIVATIONS | _TRANSCENDENTAL if sample.is_cuda else _ACTIVATIONS


def _patch_step(graph: Graph, node: fx.Node, target: Target | None) -> Step | None:
    module: Any = graph.module_of(node)
    samples = [graph.activations[each] for each in (node, *graph.sources[node])]
    if not all(map(is_planar, samples)) or not _has_only_pointwise_hooks(module):
        return None
    if target is not None:
        return Convolution(graph, node, module, target) if _is_plain_convolution(module) else None

    operation = _recognised(graph, node)
    takes_only_activations = set(operation.inputs) == set(graph.sources[node])
    if operation.kind == "max_pool" and node.all_input_nodes == graph.sources[node]:
        return MaxPool(graph, node, True, pooling_window(operation.options))
    if any(sample.shape[2:] != samples[0].shape[2:] for sample in samples):
        return None
    if operation.kind in ("batch_norm", "cat") and takes_only_activations:
        return Pointwise(graph, node, may_mask=False)
    others = (each for each in node.all_input_nodes if each not in graph.activations)
    if not all(_is_same_at_every_pixel(graph, each) for each in others):
        return None
    name, masking = _torchs_name(graph, node), _masking_on(samples[0])
    return Pointwise(graph, node, name in masking) if name in masking | _ARITHMETIC else None


def _values_of(graph: Graph, node: fx.Node) -> int:
    return max(graph.activations[each].numel() for each in (node, *graph.sources[node]))


def _is_alike_at_any_size(graph: Graph, node: fx.Node) -> bool:
    """Whether no library picks the node's kernel by the size of the batch."""
    if not tensors_in(graph.samples[node]) or not graph.sources[node]:
        return True  # It is a size or a constant.
    module = graph.module_of(node)
    layer = getattr(node.target, "__self__", module)
    is_ours = is_one_kernel(graph, node) or isinstance(layer, Leaf)
    plain = _MOVES | _ARITHMETIC | _masking_on(graph.activations[graph.input])
    return (is_ours or _torchs_name(graph, node) in plain) and _has_only_pointwise_hooks(module)


def _unpadded(graph: Graph, node: fx.Node, target: Target | None, most: int) -> Iterator[Step]:
    if all(_is_alike_at_any_size(graph, each) for each in graph.computed_with(node)):
        chunk = min(max(_MOST_UNPADDED_VALUES // _values_of(graph, node), 1), most)
        may_mask = _torchs_name(graph, node) not in _MOVES
        yield Whole(graph, node, chunk, target, pads=False, may_mask=may_mask)


def _candidates(graph: Graph, node: fx.Node, target: Target | None, most: int) -> Iterator[Step]:
    if (step := _patch_step(graph, node, target)) is not None:
        yield step
    yield from _unpadded(graph, node, target, most)
    sample = graph.activations[node]
    layer = getattr(node.target, "__self__", graph.module_of(node))
    is_known = target or isinstance(layer, Leaf) or _recognised(graph, node).kind
    chunk = min(_CHUNK_VALUES[sample.device.type] // _values_of(graph, node), _MOST_ROWS, most)
    if chunk > 1 and (sample.is_cuda or is_known):
        yield Whole(graph, node, chunk, target)


def _varied(sample: Tensor, count: int) -> Tensor:
    """A batch whose images differ. One is NaN, to show any leak into the others."""
    batch = torch.cat([sample] * count)
    if batch.is_floating_point():
        scales = torch.linspace(1, 3, count, device=sample.device)
        scales[1] = torch.nan
        scales = scales.view(-1, *[1] * (sample.dim() - 1))
        # Zeros, as after a ReLU, would give the same sum in any order.
        filling = torch.arange(1, sample.numel() + 1, device=sample.device).sin().abs()
        batch.mul_(scales).addcmul_(scales - 1, filling.view(sample.shape))
    return batch


def _keeps_every_bit(step: Step) -> bool:
    count = step.chunk if isinstance(step, Whole) and step.pads else 3
    batches = [_varied(step.graph.activations[source], count) for source in step.sources]
    # A few values may keep their bits in another kernel by chance, so small images need more tries.
    tries = min(max(_TRIED_VALUES // max(step.sample.numel(), 1), 3), _MOST_TRIES)
    tried = sorted({round(place) for place in np.linspace(0, count - 1, tries)} - {1})
    results = [step.on_batch(batches)]
    if not isinstance(step, Whole):
        faults = np.arange(count)
        sources: Any = [Patches.of_batch(Clean(each, faults), faults, each) for each in batches]
        for given in sources, [each.repacked() for each in sources]:
            call = Call(given, Clean(results[0], faults), faults[:0], NO_FAULTS, 2**62, False)
            results.append(step.run(call).whole(faults))
    alone = torch.cat([step.evaluate([each[i : i + 1].clone() for each in batches]) for i in tried])
    return all(torch.equal(bytes_of(result[tried]), bytes_of(alone)) for result in results)


def plan(
    graph: Graph, target_at: dict[fx.Node, Target], most_faults: int, fixed_batch: int | None
) -> list[Step]:
    """With `fixed_batch`, the steps give the bits of a batch of that size instead."""
    verdicts: dict[Any, bool] = {}

    def is_exact(step: Step) -> bool:
        if isinstance(step, Convolution):
            return True
        # Pointwise steps are many, and alike wherever the operation and the shapes are.
        shapes = tuple(graph.activations[source].shape for source in step.sources)
        label = operations.label_of(step.node, graph.root)
        key = (label, shapes) if isinstance(step, Pointwise) else step
        if key not in verdicts:
            try:
                verdicts[key] = _keeps_every_bit(step)
            except Exception as error:
                if not may_be_a_crash(error, step.sample.device):
                    raise
                verdicts[key] = False  # It refuses such values.
        return verdicts[key]

    steps = []
    for node in list(graph.activations)[1:]:
        target = target_at.get(node)
        candidates = (_unpadded if fixed_batch else _candidates)(graph, node, target, most_faults)
        exact = next(filter(is_exact, candidates), None)
        steps.append(exact or Whole(graph, node, fixed_batch or 1, target))
    return steps
