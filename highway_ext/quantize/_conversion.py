"""The passes over a float model that turn it into an 8-bit one."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from torch import Tensor, nn

from ._assembly import build_layers, install
from ._calibration import Calibration
from ._encodings import choose_encodings
from ._faithfulness import close_unfaithful, differ
from ._model import QuantizedModel
from ._plan import Plan
from ._planning import Planner
from ._regions import closed_modules, find_regions, outside_regions, watching_calls
from ._report import Comparison, relative_error
from ._watching import Survey, interpreting
from ._weights import weights_of
from ._wiring import wire


def convert(
    model: nn.Module,
    data: Iterator[Tensor],
    excluded: set[nn.Module],
    method: str,
    *,
    wrapped: bool,
) -> QuantizedModel:
    """Converts `model`, which must be a private copy. `wrapped` is noted in the plan.

    Each run gets a copy of its batch, since the model may change its input in place.
    """
    if (sample := next(data, None)) is None:
        raise ValueError(
            "quantize_model: calibration_data is empty, but at least one batch is expected"
        )
    closed = closed_modules(model, excluded)
    surveys = _faithful_surveys(model, sample, closed)
    planners = [Planner(survey.region, survey) for survey in surveys]

    calibrations = [Calibration(planner.region, planner.plan(), method) for planner in planners]
    with interpreting(calibrations):
        for batch in chain([sample], data):
            sample = sample if sample.any() else batch  # Errors on blank images would say little.
            model(batch.clone())
    converted = []
    for planner, calibration in zip(planners, calibrations, strict=True):
        region, plan, statistics = calibration.region, calibration.plan, calibration.statistics
        if plan.steps:
            plan.encodings = choose_encodings(region, plan, statistics)
            wire(region, plan, planner.options())
            converted.append(build_layers(region, plan, weights_of(region, plan, statistics)))
    if not converted:
        _warn("no layer was converted. The result's report() says why.")

    with interpreting([Comparison(part) for part in converted]):
        expected = model(sample.clone())
    left_float = [row for planner in planners for row in planner.left_float()]
    whole = Plan(
        [part.plan for part in converted],
        [path for path, module in model.named_modules() if module in closed],
        left_float + outside_regions(model, [survey.region for survey in surveys], closed),
        wrapped=wrapped,
    )
    paths = {module: path for path, module in model.named_modules() if path and module.state_dict()}
    body = install(model, converted).eval()
    dropped = set(paths).difference(body.modules())
    with (
        _explaining_reaches([part.region.path for part in converted]),
        watching_calls(nn.ModuleList(dropped)) as called,
    ):
        whole.error = relative_error(body(sample), expected)
    if bypassed := sorted(paths[module] for module in dropped.intersection(called)):
        raise ValueError(
            f"quantize_model: a forward that cannot be traced calls {bypassed} past the block that "
            "was replaced, so the state dict would lack their weights. Name them in exclude."
        )
    return QuantizedModel(body, whole.to_json())


def _faithful_surveys(
    model: nn.Module, sample: Tensor, closed: dict[nn.Module, str]
) -> list[Survey]:
    """Surveys the regions whose graphs give what the model does, and adds the rest to `closed`."""
    with watching_calls(model) as arities:
        untraced = model(sample.clone())

    def survey() -> tuple[list[Survey], bool]:
        surveys = [Survey(region) for region in find_regions(model, arities, closed)]
        with interpreting(surveys), _explaining_reaches([each.region.path for each in surveys]):
            return surveys, not differ(model(sample.clone()), untraced)

    surveys, is_faithful = survey()
    if is_faithful:
        return surveys
    close_unfaithful(model, sample, arities, closed)
    surveys, is_faithful = survey()
    # A model that is random, or keeps state, does not repeat its own output either.
    if not is_faithful and not differ(model(sample.clone()), untraced):
        raise ValueError(
            "quantize_model: tracing changes the float model's output. Name in exclude any module "
            "that asks for the type of its input."
        )
    return surveys


@contextmanager
def _explaining_reaches(paths: list[str]) -> Iterator[None]:
    """Explains the error when untraced code reads a child or an attribute that a graph lacks."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        if not (parts := [path for path in paths if path]):
            raise
        raise ValueError(
            f"quantize_model: a forward that cannot be traced reaches inside one of {parts}, which "
            f"were replaced: {error}. Name that one in exclude."
        ) from error


def _warn(message: str) -> None:
    warnings.warn(f"quantize_model: {message}", stacklevel=6)  # past quantize_model's decorators
