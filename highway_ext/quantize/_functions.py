"""quantize_model and load_quantized."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import Checks
from .._core.batches import batches
from .._core.models import copy_of, modules_named
from .._graph.operations import is_known_layer
from ._calibration import METHODS
from ._conversion import convert
from ._loading import rebuild
from ._model import QuantizedModel, json_in
from ._plan import KEY, Plan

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

    Returns:
        A module that is called as `model` is. Its 8-bit layers keep the float layers' names.
        Store its `state_dict()`, and restore that with `load_quantized`.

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
    if wrapped := is_known_layer(model):  # A graph can replace only the layers inside a module.
        model = nn.Sequential(model).eval()
    named = modules_named(check, "exclude", model, exclude, wrappers)
    excluded = {inner for module in named for inner in module.modules()}
    return convert(
        model, batches(check, calibration_data, model), excluded, method, wrapped=wrapped
    )


@torch.inference_mode(False)
@torch.no_grad()
def load_quantized(float_model: nn.Module, state_dict: Mapping[str, Tensor]) -> QuantizedModel:
    """Restores the result of `quantize_model` from its state dict, with no data.

    The result has the layers and the scales that were stored, whichever release stored them.

    Args:
        float_model: gives the architecture, the device and the dtype of any float layers. Its
            weights are not used, and it is left as it was.
        state_dict: that of a quantized model. `torch.load` reads it with `weights_only=True`.

    Returns:
        The quantized model, in eval mode.

    Raises:
        ValueError: for another architecture. The message names the first layer that differs.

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
    text = json_in(check.caller, state_dict[KEY])
    plan = Plan.from_json(check.caller, text)
    model, _ = _private_copy(check, "float_model", float_model)
    result = QuantizedModel(rebuild(model, plan), text)
    try:
        result.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ValueError(f"load_quantized: state_dict does not fit float_model. {error}") from None
    return result


def _private_copy(check: Checks, name: str, model: object) -> tuple[nn.Module, str]:
    """Returns a copy in eval mode, and the path that the model has inside its wrappers."""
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
        # A layer that says it stands in for nn.Linear becomes one again, so it can be converted.
        if getattr(module, "_computes_as", None) is nn.Linear:
            module._uninstrumented()  # type: ignore[operator]
    twin.requires_grad_(False).zero_grad()
    return twin.eval(), wrappers


def _unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model inside any wrappers of torch.compile and of data parallelism."""
    parallel = isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel))
    inner = model._modules.get("module" if parallel else "_orig_mod")
    return model if inner is None else _unwrapped(inner)
