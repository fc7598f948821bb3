"""quantize_model and load_quantized."""

from collections.abc import Iterable, Mapping
from itertools import chain, islice
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from .._core.arguments import Checks
from .._core.models import modules_named
from ._calibration import METHODS
from ._conversion import convert
from ._copying import kept_modules, private_copy, settle
from ._inputs import ForwardFn, batches
from ._loading import rebuild
from ._model import json_in
from ._plan import KEY

Exclusion = str | type[nn.Module]
# An 8-bit layer can take the place only of a layer inside a module.
_LONE_LAYERS = (nn.Conv2d, nn.ConvTranspose2d, nn.Linear)


@torch.inference_mode(False)
@torch.no_grad()
def quantize_model(
    model: nn.Module,
    calibration_data: Iterable[Any],
    *,
    exclude: Exclusion | Iterable[Exclusion] = (),
    method: str = "minmax",
    max_error: float | None = 0.2,
    forward_fn: ForwardFn | None = None,
    progress: bool = True,
) -> Any:
    """Returns an int8 copy of a float model, in eval mode. It takes and returns float tensors.

    Batch norm is folded, activations and residual adds are fused, and tensors stay 8-bit from layer
    to layer. What has no 8-bit form stays float, and so do the layers that would cost too much
    accuracy. `print(result.report())` shows which did and why, and each other layer's effect.

    Args:
        model: on the CPU or a GPU. It is left as it was.
        calibration_data: typical batches, as a loader gives them: tensors or NumPy arrays, or
            tuples, lists or dicts of them, with or without labels. It is read once.
        exclude: names or classes of modules that are to stay float, with all that they contain.
        method: "minmax" covers every value that was seen, and "percentile" clips outliers.
        max_error: bounds the relative error of the model's output on the calibration data, after
            each sample's own mean is taken off. None converts all that can be converted.
        forward_fn: called as `forward_fn(model, batch)` in the place of the model, where the
            signature of its `forward` does not say how to pass a batch. It returns the output.
        progress: whether to show a progress bar, once the conversion has taken two seconds.

    Returns:
        An instance of the model's class, with its attributes and methods, and with `report()`. Its
        8-bit layers keep the float layers' names. Store its `state_dict()`, and restore that with
        `load_quantized`.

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
    progress = check.flag("progress", progress)
    if max_error is not None:
        if isinstance(max_error, bool) or not isinstance(max_error, Real):
            raise TypeError(check.complaint("max_error", max_error, "a number or None"))
        if not max_error >= 0:
            raise ValueError(check.complaint("max_error", max_error, "0 or more, or None,"))
    if not (forward_fn is None or callable(forward_fn)):
        raise TypeError(check.complaint("forward_fn", forward_fn, "a function or None"))
    model, wrappers = private_copy(check, "model", model)
    settle(model)
    if wrapped := isinstance(model, _LONE_LAYERS) and not model._modules:
        model = nn.Sequential(model).eval()
    excluded = modules_named(check, "exclude", model, exclude, wrappers)
    data = batches(check, calibration_data, model, forward_fn)
    first = list(islice(data, 1))  # Reading it calls the model, which builds any lazy layers.
    kept = kept_modules(model.requires_grad_(False), excluded)
    options = {"wrapped": wrapped, "progress": progress}
    return convert(model, chain(first, data), kept, method, max_error, **options)


@torch.inference_mode(False)
@torch.no_grad()
def load_quantized(float_model: nn.Module, state_dict: Mapping[str, Tensor]) -> Any:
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
    result = rebuild(private_copy(check, "float_model", float_model)[0], text)
    try:
        result.load_state_dict(state_dict)
    except RuntimeError as error:
        raise ValueError(f"load_quantized: state_dict does not fit float_model. {error}") from None
    return result
