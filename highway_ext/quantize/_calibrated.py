"""A float model that has been recorded and calibrated, from which 8-bit models are built."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from .._core.models import copy_of
from ._architecture import layers_of, responses_of
from ._assembly import install, programs_of, weighted_steps
from ._calibration import Statistics
from ._encodings import choose_encodings
from ._gains import choose_gains
from ._graphs.graph import Node, is_within
from ._inputs import Batch
from ._measuring import Survey, measured
from ._naming import CONTAINERS, name_steps, replaceable, unnoticed, weight_path
from ._plan import Plan, RegionPlan
from ._planning import Planner, Recogniser
from ._recording.regions import Regions
from ._rounding import MOST_WEIGHTS, Covariance
from ._running import VARIES, Observed, differ, running, unfaithful
from ._weighted import layer_of, rounded_tensors
from .rules import RULES

Key = tuple[str, int]  # a layer with weights: its region's path, and its node
TOO_COSTLY = "it would cost too much accuracy"


class Calibrated:
    """`model` must be a private copy. `kept` says why some modules stay as they are."""

    def __init__(self, model: nn.Module, kept: dict[str, str], method: str, wrapped: bool) -> None:
        self.model, self._method, self._wrapped = model, method, wrapped
        self.found = Regions(model, kept)
        self.recognisers: dict[str, Recogniser] = {}
        self.statistics: dict[str, dict[int, Statistics]] = {}
        self.unconverted: dict[str, str] = {}  # why a call in each module stays float
        self.points: list[str] | None = None
        self.expected: list[list[Tensor]] = []  # what is measured of the float model, by batch

    def calibrate(
        self,
        samples: list[Batch],
        held: list[Batch],
        rest: Iterable[Batch],
        advance: Callable[[], Any],
    ) -> None:
        """Records the model on the first of the small `samples`, and checks that on all of them."""
        model, found = self.model, self.found
        while True:
            found.record(samples[0])
            self.recognisers = {path: Recogniser(each) for path, each in found.recordings.items()}
            planners = self.planners(set())
            plans = [planner.plan() for planner in planners]
            self.unconverted = {
                planner.graph.scope_of(number).path: reason
                for planner in planners
                for number, reason in planner.reasons.items()
            }
            plans = [plan for plan in plans if plan.steps]
            self.recognisers = {
                p.graph.scope.path: self.recognisers[p.graph.scope.path] for p in plans
            }
            graphs = [self._collapsed(plan).graph for plan in plans]
            wrong = {k: v for each in samples for k, v in unfaithful(model, graphs, each).items()}
            if not wrong:
                self.survey = Survey(model, list(self.recognisers), samples[0])
                self.points = self.survey.points
                wrong = dict.fromkeys(self._gather(plans, samples[0], held, rest, advance), VARIES)
            if not wrong:
                break
            found.close(wrong)
        self._require_finite(plans)
        self._replaced = replaceable(model, plans, found.inspected)
        expected = samples[0](model)
        is_steady = not differ(samples[0](model), expected)  # It is not if it keeps state.

        def is_same() -> bool:
            return not differ(samples[0](model), expected) or not is_steady

        self._replaced = unnoticed(model, plans, self._replaced, is_same)

    def _gather(
        self,
        plans: list[RegionPlan],
        sample: Batch,
        held: list[Batch],
        rest: Iterable[Batch],
        advance: Callable[[], Any],
    ) -> set[str]:
        """Gathers the statistics, unless it returns modules whose graphs do not suit `held`."""

        def observe(statistics: dict[int, Statistics], number: int, value: Tensor) -> Tensor:
            statistics[number].add(value)
            return value

        observed = []
        for plan in plans:
            own = self.statistics[plan.graph.scope.path] = {
                n: Statistics(self._method, step.has_tokens)
                for step in plan.steps
                for n in (*step.inputs, *step.outputs)
            }
            for step in weighted_steps(plan):
                if math.prod(filters := step.options["filters"]) <= MOST_WEIGHTS * filters[0]:
                    geometry = RULES[step.kind].geometry(step)  # type: ignore[attr-defined]
                    own[step.inputs[0]].covariances[step.nodes[0]] = Covariance(filters, geometry)
            observed.append(Observed(self._collapsed(plan).graph, own, partial(observe, own)))
        self.expected = []
        with running(self.model, observed) as missed:
            for batch in held:
                self.expected.append(measured(self.model, batch, self.points))
                if missed:
                    return missed
                advance()
            for batch in rest:
                batch(self.model)
                advance()
            if not all(
                s.count for plan in plans for s in self.statistics[plan.graph.scope.path].values()
            ):
                sample(self.model)
        return set()

    def _require_finite(self, plans: list[RegionPlan]) -> None:
        for plan in plans:
            path = plan.graph.scope.path
            for step in weighted_steps(plan):
                head = self.recognisers[path].nodes[step.nodes[0]]
                constants = self.recognisers[path].operation(head).constants.values()
                if not all(each is None or each.isfinite().all() for each in constants):
                    name = plan.graph.scope_of(head.number).path
                    raise ValueError(
                        f"quantize_model: {name} holds NaN or infinity, but finite weights are "
                        "expected"
                    )
            wanted = {n for step in plan.steps for n in RULES[step.kind].byte_inputs(step)}
            for number in sorted(wanted | plan.byte_outputs()):
                below, above = self.statistics[path][number].extremes().amax(1).tolist()
                if not math.isfinite(below + above):
                    name = plan.graph.scope_of(number).path or "the model"
                    raise ValueError(
                        f"quantize_model: the output of {name} ranges from {-below} to {above} on "
                        "calibration_data, but finite values are expected"
                    )

    def planners(self, left_float: set[Key]) -> list[Planner]:
        def objection(path: str, node: Node) -> str | None:
            graph = self.recognisers[path].graph
            caller, weight = graph.scope_of(node.number).path, weight_path(graph, node) or ""
            if isinstance(self.model.get_submodule(caller), CONTAINERS):
                return "a Sequential calls it as a function"
            reasons = [
                r for kept, r in self.found.kept.items() if is_within(weight or caller, kept)
            ]
            return TOO_COSTLY if (path, node.number) in left_float else next(iter(reasons), None)

        return [Planner(each, partial(objection, path)) for path, each in self.recognisers.items()]

    @staticmethod
    def _collapsed(plan: RegionPlan) -> RegionPlan:
        taken = {number for step in plan.steps for number in step.nodes}
        return replace(plan, graph=plan.graph.collapsed(taken))

    def regions(self, left_float: set[Key]) -> Iterator[tuple[RegionPlan, dict[int, Tensor]]]:
        """Yields the plan of each region that has steps, with its tensors' gains."""
        for planner in self.planners(left_float):
            if (plan := planner.plan()).steps:
                statistics = self.statistics[plan.graph.scope.path]
                gains = choose_gains(plan, statistics)
                plan.encodings = choose_encodings(plan, statistics, gains)
                yield self._collapsed(plan), gains

    def build(self, left_float: set[Key], *, is_trial: bool) -> tuple[nn.Module, Plan]:
        """Returns an 8-bit model and its plan. A trial has no programs for the inner blocks."""
        regions = list(self.regions(left_float))
        plan = Plan([region for region, _ in regions], layers_of(self.model), self._wrapped)
        if not is_trial:
            plan.responses = responses_of(self.model, [region.graph for region in plan.regions])
        name_steps(self.model, plan.regions, self._replaced)
        layers = {}
        for region, gains in regions:
            path = region.graph.scope.path
            for step in weighted_steps(region):
                scale, statistics = region.encodings[step.inputs[0]].scale, self.statistics[path]
                tensors = rounded_tensors(
                    self.recognisers[path], step, scale, statistics[step.inputs[0]], gains
                )
                layers[step.name] = layer_of(region, step, *tensors)
        model = copy_of(self.model)
        install(model, plan, layers, programs_of(plan, whole_regions_only=is_trial))
        return model, plan
