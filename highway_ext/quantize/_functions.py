"""quantize_model and load_quantized."""

from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import Checks
from .._core.batches import batches
from .._core.models import copy_of, modules_named
from .._graph.operations import is_known_layer
from .._graph.tracer import Untraceable
from ..conv._linear import InstrumentableLinear
from ..conv._subclasses import swap_back
from ._assembly import install
from ._calibration import METHODS
from ._conversion import convert
from ._model import QuantizedModel
from ._plan import KEY, Plan, RegionPlan
from ._regions import Region
from ._steps import make_modules

Exclusion = str | type[nn.Module]


@torch.inference_mode(False)
@torch.no_grad()
def quantize_model(
    model: nn.Module,
    calibration_data: Iterable[Any],
    *,
    exclude: Exclusion | Iterable[Exclusion] = (),
    method: str = "minmax",
) -> QuantizedModel:
    """Returns an int8 copy of a float CNN, in eval mode. It takes and returns float tensors.

    Batch norm is folded, activations and residual adds are fused, and tensors stay 8-bit from layer
    to layer. What has no 8-bit form stays float. `print(result.report())` shows which layers did
    and why, and the error of each of the others.

    Args:
        model: called with one tensor, on the CPU or a GPU. It is left as it was.
        calibration_data: typical input batches, or `(input, label)` pairs. It is read once.
        exclude: names or classes of modules that are to stay float, with all that they contain.
        method: "minmax" covers every value that was seen, and "percentile" clips outliers.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
        >>> images = torch.randn(4, 3, 16, 16)
        >>> quantized = quantize_model(model, [images])
        >>> quantized.get_submodule("0").weight.dtype
        torch.int8
        >>> torch.allclose(quantized(images), model(images), atol=0.05)
        True
    """
    check = Checks("quantize_model")
    method = check.choice("method", method, METHODS)
    model, wrappers = _private_copy(check, "model", model)
    named = modules_named(check, "exclude", model, exclude, wrappers)
    excluded = {inner for module in named for inner in module.modules()}
    return convert(model, batches(check, calibration_data, model), excluded, method)


@torch.inference_mode(False)
@torch.no_grad()
def load_quantized(float_model: nn.Module, state_dict: Mapping[str, Tensor]) -> QuantizedModel:
    """Restores the result of `quantize_model` from its state dict, with no data.

    `float_model` gives the architecture, the device and the dtype of any float layers. Its weights
    are not used, and it is left as it was.

    Example:
        >>> def make():
        ...     return torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU())
        >>> images = torch.randn(4, 3, 16, 16)
        >>> quantized = quantize_model(make(), [images])
        >>> restored = load_quantized(make(), quantized.state_dict())
        >>> torch.equal(restored(images), quantized(images))
        True
    """
    check = Checks("load_quantized")
    if not isinstance(state_dict, Mapping):
        raise TypeError(check.complaint("state_dict's type", type(state_dict), "a dict"))
    if KEY not in state_dict:
        raise ValueError(
            f"load_quantized: state_dict has no {KEY!r}, but the state dict of a result of "
            "quantize_model is expected"
        )
    plan = Plan.from_tensor(check.caller, state_dict[KEY])
    model, _ = _private_copy(check, "float_model", float_model)
    closed = {_submodule(model, path): "it was not entered" for path in plan.closed}
    converted = []
    for part in plan.regions:
        region = _matching_region(model, part, closed)
        converted.append((region, part, make_modules(region, part, None)))
    result = QuantizedModel(install(model, converted), plan)
    try:
        result.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ValueError(f"load_quantized: state_dict does not fit float_model. {error}") from None
    return result


def _private_copy(check: Checks, name: str, model: object) -> tuple[nn.Module, str]:
    """The copy, and the path that the model has inside its wrappers."""
    if not isinstance(model, nn.Module) or isinstance(
        model, (torch.jit.ScriptModule, QuantizedModel)
    ):
        raise TypeError(check.complaint(f"{name}'s type", type(model), "a float, eager nn.Module"))
    if any(tensor.is_meta for tensor in model.parameters()):
        raise ValueError(check.complaint(f"{name}'s device", "meta", "a CPU or CUDA device"))
    bare = _unwrapped(model)
    wrappers = next(path for path, module in model.named_modules() if module is bare)
    twin = copy_of(bare)
    for module in twin.modules():
        if isinstance(module, InstrumentableLinear):
            swap_back(module)
    twin.requires_grad_(False).zero_grad()
    return (nn.Sequential(twin) if is_known_layer(twin) else twin).eval(), wrappers


def _unwrapped(model: nn.Module) -> nn.Module:
    """What torch.compile and the data-parallel wrappers add is not part of the architecture."""
    parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    inner = model._modules.get("module" if parallel else "_orig_mod")
    return model if inner is None else _unwrapped(inner)


def _another_architecture(detail: str) -> ValueError:
    return ValueError(f"load_quantized: float_model is of another architecture: {detail}")


def _submodule(model: nn.Module, path: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError:
        raise _another_architecture(f"it has no module {path!r}") from None


def _matching_region(model: nn.Module, plan: RegionPlan, closed: dict[nn.Module, str]) -> Region:
    try:
        region = Region(plan.path, _submodule(model, plan.path), plan.arity, closed)
    except Untraceable as error:
        culprit = type(error.culprit).__name__
        raise _another_architecture(f"its {culprit} cannot be traced: {error}") from None
    for found, stored in zip_longest(region.description(), plan.description):
        if found != stored:
            within = f"in {plan.path}, " if plan.path else ""
            raise _another_architecture(f"{within}it has {found}, but state_dict has {stored}")
    return region
