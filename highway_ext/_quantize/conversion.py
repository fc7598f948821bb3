"""The passes over a float model that turn it into an 8-bit one."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from torch import Tensor, nn

from .assembly import install
from .calibration import Calibration
from .encodings import choose_encodings
from .model import QuantizedModel
from .plan import Plan
from .planning import Planner
from .regions import find_regions, outside_regions, watching_calls
from .report import Comparison, relative_error
from .steps import make_modules
from .watching import Survey, interpreting

# Past this, a graph's output differs from its model's by more than the order of a sum explains.
_FAITHFUL = 0.02


def convert(
    model: nn.Module, data: Iterator[Tensor], excluded: set[nn.Module], method: str
) -> QuantizedModel:
    """Uses up `model`. Each run gets a copy of its batch, which the model may change in place."""
    if (sample := next(data, None)) is None:
        raise ValueError(
            "quantize_model: calibration_data is empty, but at least one batch is expected"
        )
    with watching_calls(model) as arities:
        untraced = model(sample.clone())
    regions, closed = find_regions(model, arities, excluded)
    surveys = [Survey(region) for region in regions]
    with interpreting(surveys), _explaining_reaches([region.path for region in regions]):
        drift = relative_error(model(sample.clone()), untraced)
    if drift > _FAITHFUL:
        _warn(
            f"tracing changed the float model's output by {drift:.0%}. Exclude any module that is "
            "random, keeps state, or asks for the type of its input."
        )
    planners = [Planner(survey.region, survey) for survey in surveys]

    calibrations = [Calibration(planner.region, planner.plan(), method) for planner in planners]
    with interpreting(calibrations):
        for batch in chain([sample], data):
            sample = sample if sample.any() else batch  # Errors on blank images would say little.
            model(batch.clone())
    converted = []
    for calibration in calibrations:
        region, plan, statistics = calibration.region, calibration.plan, calibration.statistics
        if plan.steps:
            plan.encodings = choose_encodings(region, plan, statistics)
            converted.append((region, plan, make_modules(region, plan, statistics)))
    if not converted:
        _warn("no layer was converted. The result's report() says why.")

    with interpreting([Comparison(*parts) for parts in converted]):
        expected = model(sample.clone())
    left_float = [row for planner in planners for row in planner.left_float()]
    whole = Plan(
        [plan for _, plan, _ in converted],
        [path for path, module in model.named_modules() if module in closed],
        left_float + outside_regions(model, regions, closed),
    )
    result = QuantizedModel(install(model, converted), whole)
    paths = {region.module: region.path for region, _, _ in converted}
    with (
        _explaining_reaches(list(paths.values())),
        watching_calls(nn.ModuleList(paths)) as called,
    ):
        whole.error = relative_error(result(sample), expected)
    if bypassed := [path for module, path in paths.items() if module in called]:
        _warn(
            f"the float {bypassed} still ran: a forward that cannot be traced holds them other "
            "than as submodules, such as in a list. Name them in exclude, or the state dict will "
            "lack their weights."
        )
    return result


@contextmanager
def _explaining_reaches(paths: list[str]) -> Iterator[None]:
    """A graph lacks its module's layout, and what that module's forward stored."""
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
