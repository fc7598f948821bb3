"""Measures each 8-bit layer's error, and sets out what was converted and what was not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._core import torch_private
from ..int8._layers import quantize
from ._assembly import AS_IMAGES, Converted
from ._layers import Dequantize
from ._plan import WEIGHTED, Plan, Step
from ._watching import Watcher


def relative_error(found: Any, expected: Any) -> float:
    """Returns the norm of the difference over that of `expected`, for all their float tensors."""
    difference = size = 0.0
    for ours, theirs in zip(
        torch_private.tree_leaves(found), torch_private.tree_leaves(expected), strict=True
    ):
        if isinstance(theirs, Tensor) and theirs.is_floating_point():
            difference += (ours.float() - theirs.float()).square().sum().item()
            size += theirs.float().square().sum().item()
    return float((difference / (size or 1)) ** 0.5)


class Comparison(Watcher):
    """Gives each step the float model's own inputs, so that the error it notes is its own."""

    def __init__(self, converted: Converted) -> None:
        region, plan, modules = converted
        super().__init__(region)
        self._plan, self._modules = plan, modules
        self._starting = {step.nodes[0]: step for step in plan.steps if step.kind != "flatten"}
        self._waiting: dict[int, tuple[Step, Tensor]] = {}

    def run_node(self, n: fx.Node) -> Any:
        number = self.region.numbers[n]
        if step := self._starting.get(number):
            self._waiting[step.output] = step, self._attempt(step, n)
        result = super().run_node(n)
        if number in self._waiting:
            step, found = self._waiting.pop(number)
            step.error = relative_error(found.reshape(result.shape), result)
        return result

    def _attempt(self, step: Step, head: fx.Node) -> Tensor:
        encodings, inputs = self._plan.encodings, []
        for number, as_bytes in self._plan.operands(step):
            x = self.env[self.region.nodes[number]]
            x = x[AS_IMAGES] if x.dim() == 2 else x
            inputs.append(quantize(x, *encodings[number]) if as_bytes else x)
        options = {} if step.kind in WEIGHTED else self.region.operation(head).options
        options = dict(fx.node.map_arg(options, self.env.__getitem__))
        module = self._modules[step.name]
        if step.writes_float:
            return module(*inputs, **options, out_dtype=torch.float32)
        dequantize = Dequantize([encodings[step.output]], None)
        return dequantize(module(*inputs, **options), out_dtype=torch.float32, channels_last=True)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _work_of(step: Step) -> str:
    if step.kind not in ("conv", "requantize"):
        return step.kind
    adds = len(step.inputs) > 1
    folds = len(step.nodes) > 1 + adds + bool(step.activation)
    parts = {"conv": step.kind == "conv", "batch_norm": folds, "add": adds}
    return " + ".join(filter(None, [*(k for k, v in parts.items() if v), step.activation]))


def format_report(plan: Plan) -> str:
    converted = [("8-bit layer", "work", "output", "error")]
    for region in plan.regions:
        for step in region.steps:
            if step.kind != "flatten":
                output = "float" if step.writes_float else region.encodings[step.output].dtype
                name = f"{region.path}.{step.name}".removeprefix(".")
                written = str(output).removeprefix("torch.")
                converted.append((name, _work_of(step), written, f"{step.error:.2%}"))
    lines = [*_table(converted), ""]
    if plan.left_float:
        lines += [*_table([("float layer", "type", "reason"), *plan.left_float]), ""]
    summary = f"8-bit layers: {len(converted) - 1}. Float layers: {len(plan.left_float)}."
    return "\n".join([*lines, f"{summary} Error of the model's output: {plan.error:.2%}."])
