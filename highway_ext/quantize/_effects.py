"""Estimates the error that each layer's rounding makes in the model's output.

A layer is given the float model's own inputs, and its error `d` is how far its 8-bit result is from
the float one. To first order, that changes the model's output by `J d`. For a random direction `v`,
the mean of `(v . J d)^2` is the square of that change's norm. One backward pass gives `v . J d` for
every layer and every sample at once.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..int8._layers import Encoding
from ._assembly import weighted_steps
from ._calibrated import Calibrated, Key
from ._graphs.code import Parameters, compiled
from ._graphs.graph import Graph, Scope
from ._graphs.templates import Ref
from ._inputs import Batch
from ._measuring import centred, measured, size_of
from ._plan import RegionPlan, Step
from ._running import Observed, running
from ._weighted import layer_of, rounded_tensors
from ._wiring import Wiring
from .rules import RULES

_PROJECTIONS = 48  # over all samples, which gives an effect to within about a tenth
_MOST_DIRECTIONS = 8


def _rounded(x: Tensor, encoding: Encoding, gain: Any) -> Tensor:
    limits, scale = torch.iinfo(encoding.dtype), encoding.scale / gain
    lowest, highest = limits.min - encoding.zero_point, limits.max - encoding.zero_point
    return (x / scale).round().clamp(lowest, highest) * scale  # type: ignore[no-any-return]


class _Probe:
    """Runs a region's steps beside its float graph, and adds `weight * d` to each one's output.

    Rounding a tensor counts against the layers that read it, since leaving those in float is what
    would stop it. It counts against its writer only if no layer with weights reads it.
    """

    def __init__(
        self, calibrated: Calibrated, region: RegionPlan, gains: dict[int, Tensor], found: Any
    ) -> None:
        self._region, self._gains, self._found = region, gains, found
        steps = weighted_steps(region)
        self._heads = {step.nodes[0]: step for step in steps}
        self._tails = {step.output: step for step in steps}
        self._attempts = {step.output: self._attempt(calibrated, step) for step in steps}
        self._reads = {step.inputs[0] for step in steps}
        for step in reversed(region.steps):
            if RULES[step.kind].keeps_encoding and self._reads.intersection(step.outputs):
                self._reads.add(step.inputs[0])
        self._inputs = {number for step in steps for number in step.inputs}
        self._values: dict[int, Tensor] = {}
        self._results: dict[int, Tensor] = {}

    def observed(self) -> Observed:
        return Observed(self._region.graph, {*self._inputs, *self._heads, *self._tails}, self._see)

    def _attempt(self, calibrated: Calibrated, step: Step) -> Callable[..., Tensor]:
        """Returns the step as a function of float tensors, which does not round its output."""
        region, source = self._region, step.inputs[0]
        gains = {source: self._gains[source]} if source in self._gains else {}
        alone = replace(step, writes_float=True, name="layer", replaces=False)
        inputs = tuple(map(Ref, step.inputs))
        scope = Scope("", min(step.nodes), max(step.nodes) + 1, inputs, {}, Ref(step.output))
        graph = Graph(
            [n for n in region.graph.nodes if n.number in step.nodes], [scope], region.graph.forms
        )
        plan = RegionPlan(graph, [alone], region.encodings, dict.fromkeys(gains, 0))
        path = region.graph.scope.path
        tensors = rounded_tensors(
            calibrated.recognisers[path],
            alone,
            region.encodings[source].scale,
            calibrated.statistics[path][source],
            gains,
        )
        holder = nn.ModuleDict({"layer": layer_of(plan, alone, *tensors)})
        parameters = Parameters((), {})
        run = compiled(Wiring(plan, graph).program(), parameters)
        return lambda *values: run(holder, parameters.bind(values, {}))

    def _see(self, number: int, value: Tensor) -> Tensor:
        with torch.no_grad():
            if step := self._heads.get(number):
                inputs = [self._values[each] for each in step.inputs]
                self._results[step.output] = self._attempts[step.output](*inputs)
            if step := self._tails.get(number):
                result = self._results.pop(number)
                if not step.writes_float and number not in self._reads:
                    gain = self._gains[number].view(-1, 1, 1) if number in self._gains else 1
                    result = _rounded(result, self._region.encodings[number], gain)
                error = (result - value).to(value.dtype)
        if step and len(value):
            weights = value.new_zeros([len(value)] + [1] * (value.dim() - 1), requires_grad=True)
            own = float(error.float().norm() / value.detach().float().norm().clamp(min=1e-30))
            self._found.append(((self._region.graph.scope.path, step.nodes[0]), weights, own))
            value = torch.addcmul(value, weights, error)
        if number in self._inputs:
            self._values[number] = value
        return value


def estimate_effects(
    calibrated: Calibrated, batches: list[Batch], advance: Callable[[], Any]
) -> dict[Key, float]:
    """Returns each layer's effect, as a relative error.

    Where no gradient leads from the output to a layer, it is the layer's own relative error.
    """
    found: list[tuple[Key, Tensor, float]] = []
    probes = [_Probe(calibrated, *each, found) for each in calibrated.regions(set())]
    samples = sum(batch.size() or 1 for batch in batches)
    directions = min(math.ceil(_PROJECTIONS / samples), _MOST_DIRECTIONS)
    generator = torch.Generator().manual_seed(0)
    squares: dict[Key, float] = defaultdict(float)
    own_errors: dict[Key, float] = {}
    with running(calibrated.model, [probe.observed() for probe in probes]):
        for batch in batches:
            found.clear()
            try:
                with torch.enable_grad():
                    outputs = measured(calibrated.model, batch, calibrated.points)
                    outputs = [x for x in outputs if x.requires_grad and size_of(x)]
                    # Gradients of about 1 do not vanish in float16.
                    unit = min(map(size_of, outputs), default=1)
                    outputs = [centred(x) * (unit / size_of(x)) for x in outputs]
            except RuntimeError:  # The model does something that autograd refuses.
                outputs = []
                measured(calibrated.model, batch, calibrated.points)
            own_errors |= {key: own for key, _, own in found}
            for _ in range(directions if outputs else 0):
                draw = partial(torch.randn, generator=generator, device="cpu")
                vectors = [draw(x.shape).to(x) for x in outputs]
                try:
                    slopes = torch.autograd.grad(
                        outputs, [each[1] for each in found], vectors, True, allow_unused=True
                    )
                except RuntimeError:  # The model changes in place what a derivative needs.
                    break
                for (key, _, _), slope in zip(found, slopes, strict=True):
                    if slope is not None:
                        squares[key] += float(slope.double().norm() / unit) ** 2 / len(outputs)
            advance()
    effects = {key: math.sqrt(total / directions / len(batches)) for key, total in squares.items()}
    return own_errors | {key: effect for key, effect in effects.items() if math.isfinite(effect)}
