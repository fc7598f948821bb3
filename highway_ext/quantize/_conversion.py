"""The passes over a float model that turn it into an 8-bit one."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import nn

from ._assembly import weighted_steps
from ._calibrated import Calibrated, Key
from ._effects import estimate_effects
from ._inputs import Batch
from ._measuring import error_of, measured
from ._naming import weight_path
from ._running import differ
from ._search import Choice, search
from ._summary import summarise, work_of

# The batches that are held, to measure errors on: the first, up to either limit.
HELD_BYTES, HELD_SAMPLES = 1 << 30, 256
_PROBED_BYTES = 16 * 3 * 224 * 224 * 4  # of the inputs on which effects are estimated
_PROBED_AT_ONCE = 4  # samples, since a backward pass keeps every tensor


def convert(
    model: nn.Module,
    data: Iterator[Batch],
    kept: dict[str, str],
    method: str,
    max_error: float | None,
    *,
    wrapped: bool,
    progress: bool,
) -> nn.Module:
    """Converts `model`, which must be a private copy. `wrapped` is noted in the plan."""
    from tqdm.auto import tqdm  # It is slow to import.

    held = _hold(data)
    calibrated = Calibrated(model, kept, method, wrapped)
    with calibrated.found.closing_those_with_state():
        samples = _samples(model, held)
        if differ(samples[0](model), samples[0](model)):
            held, samples = ([b._replace(is_seeded=True) for b in each] for each in (held, samples))
    with tqdm(
        desc="quantize_model", unit=" passes", delay=2, leave=False, disable=not progress
    ) as bar:
        bar.set_postfix_str("calibrating", refresh=False)
        calibrated.calibrate(samples, held, data, bar.update)
        bar.set_postfix_str("finding each layer's effect", refresh=False)
        effects = estimate_effects(calibrated, _probed(held, samples), bar.update)

        def error_with(left_float: set[Key]) -> float:
            bar.set_postfix_str(f"trying {len(left_float)} layers in float", refresh=False)
            trial, found = calibrated.build(left_float, is_trial=True)[0], []
            for batch in held:
                found.append(measured(trial, batch, calibrated.points))
                bar.update()
            return error_of(found, calibrated.expected)

        if max_error is None:
            left_float, error = set[Key](), error_with(set())
        else:
            left_float, error = search(_choices(calibrated, effects), max_error, error_with)
    result, plan = calibrated.build(left_float, is_trial=False)
    plan.summary = summarise(calibrated, plan, left_float, effects, error)
    result._plan_json = plan.to_json()  # type: ignore[assignment]
    _warn_of_little_work(plan.summary.multiply_adds, bool(left_float))
    return result


def _hold(data: Iterator[Batch]) -> list[Batch]:
    held, size, count = [], 0, 0
    for batch in data:
        held.append(batch)
        size, count = size + batch.bytes(), count + (batch.size() or 1)
        if size >= HELD_BYTES or count >= HELD_SAMPLES:
            break
    if not held:
        raise ValueError(
            "quantize_model: calibration_data is empty, but at least one batch is expected"
        )
    return held


def _samples(model: nn.Module, held: list[Batch]) -> list[Batch]:
    """Returns small batches of two sizes, or else a whole one. Blank images would say little."""
    first = next((batch for batch in held if any(x.any() for x in batch.tensors())), held[0])
    if size := first.size():
        with suppress(Exception):  # The model may need its batch as it is.
            samples = [first.rows([0, 1 % size]), first.rows([0])]
            for sample in samples:
                sample(model)
            return samples
    return [first]


def _probed(held: list[Batch], samples: list[Batch]) -> list[Batch]:
    """Returns small batches from all over `held`."""
    pieces = []
    for batch in (each for each in held if any(x.any() for x in each.tensors())):
        rows = range((batch.size() or 0) if len(samples) > 1 else 0)
        starts = rows[::_PROBED_AT_ONCE]
        pieces += [(batch, rows[start : start + _PROBED_AT_ONCE]) for start in starts] or [
            (batch, rows)
        ]
    if not pieces:
        return samples[:1]
    batch, rows = pieces[0]
    size = batch.bytes() * (len(rows) or 1) // ((batch.size() or 1) if rows else 1)
    count = min(max(_PROBED_BYTES // max(size, 1), 1), len(pieces), 16)
    picked = (pieces[number * len(pieces) // count] for number in range(count))
    return [batch.rows(rows) if rows else batch for batch, rows in picked]


def _choices(calibrated: Calibrated, effects: dict[Key, float]) -> list[Choice]:
    calls: dict[Any, list[tuple[Key, int]]] = defaultdict(list)
    for planner in calibrated.planners(set()):
        region = planner.plan()
        graph, path = region.graph, region.graph.scope.path
        for step in weighted_steps(region):
            key = path, step.nodes[0]
            weight = weight_path(graph, calibrated.recognisers[path].nodes[step.nodes[0]])
            calls[weight or key].append((key, work_of(calibrated, path, step)))
    return [
        Choice(
            [key for key, _ in each],
            sum(effects.get(key, 0) ** 2 for key, _ in each),
            sum(work for _, work in each) / calibrated.survey.work,
        )
        for each in calls.values()
    ]


def _warn_of_little_work(multiply_adds: Any, is_bounded: bool) -> None:
    converted, whole = multiply_adds[:2]
    if converted * 2 < whole or not converted:
        what = f"only {converted / (whole or 1):.0%} of the multiply-adds are in int8"
        hint = " A larger max_error would convert more." * is_bounded
        warnings.warn(
            f"quantize_model: {what if converted else 'no layer was converted'}. The result's "
            f"report() says why.{hint}",
            stacklevel=6,  # past quantize_model's decorators
        )
