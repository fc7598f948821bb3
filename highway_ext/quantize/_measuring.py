"""Counts a model's work, and measures the error of its output."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._core.models import tensors_in
from ._graphs.functions import is_selection
from ._inputs import Batch
from ._recording.regions import intercepting

_SELECTED = "selected"  # among a tensor's origins
_LEAST_VARIATION = 1e-4


def tensors_of(output: Any) -> list[Tensor]:
    """Returns the tensors in an output, which may be an object of the model's own."""
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, dict):
        parts: Any = output.values()
    elif is_dataclass(output):
        parts = (getattr(output, each.name) for each in fields(output))
    else:
        parts = output if isinstance(output, (tuple, list)) else ()
    return [x for part in parts for x in tensors_of(part)]


def multiply_adds(label: str, input: Any, weight: Any, output: Any) -> int:
    """Counts those of a layer with weights, from three shapes."""
    if label == "linear":
        return math.prod(input) * (weight[0] if len(weight) > 1 else 1)
    return math.prod(input if "transpose" in label else output) * math.prod(weight[1:])


class Survey(TorchFunctionMode):
    """Watches one run, to count its work and to find the last tensors whose shapes are fixed.

    Those are the regions' outputs from which something is selected by value, as in a detector.
    """

    def __init__(self, model: nn.Module, regions: list[str], batch: Batch) -> None:
        super().__init__()
        self.convolutions = self.work = 0  # multiply-adds
        self.calls: dict[str, list[int]] = {path: [] for path in regions}  # each one's work
        self._origins = WeakIdKeyDictionary()
        self._last: set[str] = set()
        paths = {model.get_submodule(path): path for path in regions}

        def region(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            before, output = self.work, forward(*args, **kwargs)
            self.calls[paths[module]].append(self.work - before)
            for x in tensors_of(output):
                if _SELECTED not in self._origins.get(x, ()):
                    self._origins[x] = {paths[module]}
            return output

        def uncompiled(module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
            return module._orig_mod(*args, **kwargs)

        wrappers = {
            module: uncompiled for module in model.modules() if "_orig_mod" in module._modules
        }
        with intercepting("forward", wrappers | dict.fromkeys(paths, region)), self:
            outputs = tensors_of(batch(model))
        origins = set().union(*(self._origins.get(x, ()) for x in outputs))
        is_fixed = _SELECTED not in origins and any(x.is_floating_point() for x in outputs)
        last = (self._last | origins) - {_SELECTED} or set(regions)
        # The regions at whose outputs the error is measured, or None for the model's own output.
        self.points = None if is_fixed else sorted(last)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return result
        if outputs := tensors_in(args[0] if func is Tensor.__setitem__ else result):
            inputs = tensors_in((args, kwargs))
            self._count(getattr(func, "__name__", ""), inputs, outputs[0])
            origins = set().union(*(self._origins.get(x, ()) for x in inputs))
            if origins and (_SELECTED in origins or is_selection(func, args)):
                self._last |= origins
                origins = {_SELECTED}
            for x in outputs:
                self._origins[x] = origins
        return result

    def _count(self, label: str, inputs: list[Tensor], output: Tensor) -> None:
        if label == "multi_head_attention_forward":
            self.work += sum(x.numel() for x in (*inputs[:3], output)) * output.shape[-1]
        elif label == "linear" or (label.startswith("conv") and label.endswith("d")):
            count = multiply_adds(label, inputs[0].shape, inputs[1].shape, output.shape)
            self.work += count
            self.convolutions += count * (label != "linear")


@contextmanager
def _collecting(model: nn.Module, points: list[str]) -> Iterator[list[Tensor]]:
    found: list[Tensor] = []

    def collect(module: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        found.extend(x.clone() for x in tensors_of(output))
        return output

    modules = [model.get_submodule(path) for path in points]
    with intercepting("_compiled_call_impl", dict.fromkeys(modules, collect)):
        yield found


def measured(model: nn.Module, batch: Batch, points: list[str] | None) -> list[Tensor]:
    """Runs the model, and returns the tensors at which its error is measured."""
    with _collecting(model, points or []) as found:
        output = batch(model)
    tensors = found if points else tensors_of(output)
    return [x for x in tensors if x.is_floating_point()] or tensors


def centred(x: Tensor) -> Tensor:
    """Takes off each sample's mean, unless a sample has one value. Infinities count as zero."""
    rows = x.float().reshape(len(x) if x.dim() else 1, -1) if x.numel() else x.float().view(0, 0)
    rows = rows.nan_to_num(0, 0, 0)
    return rows - rows.mean(1, keepdim=True) if rows.shape[1] > 1 else rows


def size_of(x: Tensor) -> float:
    """Returns the norm that an error is relative to. Rounding alone varies a constant output."""
    whole = x.detach().float().nan_to_num(0, 0, 0).norm()
    return float(centred(x.detach()).norm().maximum(_LEAST_VARIATION * whole))


def error_of(found: list[list[Tensor]], expected: list[list[Tensor]]) -> float:
    """Returns the largest relative error of any output, over all batches."""
    sums: dict[int, list[float]] = {}
    for ours, theirs in zip(found, expected, strict=True):
        if [x.shape for x in ours] != [x.shape for x in theirs]:
            return math.inf
        for number, (x, y) in enumerate(zip(ours, theirs, strict=True)):
            if (x.isfinite() != y.isfinite()).any():
                return math.inf
            total = sums.setdefault(number, [0.0, 0.0])
            total[0] += torch.linalg.vector_norm(centred(x) - centred(y)).item() ** 2
            total[1] += size_of(y) ** 2
    return max((math.sqrt(wrong / (size or 1)) for wrong, size in sums.values()), default=0.0)
