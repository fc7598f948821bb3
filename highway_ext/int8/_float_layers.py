"""What `Int8Conv2d.from_float` reads from a float layer and from its inputs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .._core.arguments import Checks
from .._core.dlpack import is_array
from .._core.models import WEIGHT_HOOKS, copy_of, refreshed
from ._arguments import finite

_check = Checks("Int8Conv2d")
_OPTIONS = ("stride", "padding", "dilation", "groups", "padding_mode")


def _require_plain(conv: object) -> None:
    if not isinstance(conv, nn.Conv2d):
        raise TypeError(_check.complaint("conv's type", type(conv), "nn.Conv2d"))
    for method in "__call__", "forward", "_conv_forward":
        bound = getattr(conv, method)
        is_own = getattr(bound, "__self__", None) is conv
        if not is_own or bound.__func__ is not getattr(nn.Conv2d, method):
            expected = f"one that keeps nn.Conv2d's {method}"
            raise TypeError(_check.complaint("conv's type", type(conv), expected))
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in conv.parameters()):
        raise ValueError("Int8Conv2d: conv has no weights yet: run it, or load them, first")
    before = [h for h in conv._forward_pre_hooks.values() if not isinstance(h, WEIGHT_HOOKS)]
    for hook in *before, *conv._forward_hooks.values():
        raise ValueError(
            f"Int8Conv2d: conv has the forward hook {hook!r}, which may change its result. Remove "
            "it, and register it on the converted layer if that needs it."
        )


@torch.no_grad()
def _next_weights(conv: nn.Conv2d) -> tuple[Tensor, Tensor | None]:
    twin = refreshed(copy_of(conv))  # Finding them moves spectral_norm's estimate.
    return twin.weight, twin.bias


def weights_of(conv: nn.Conv2d) -> tuple[Tensor, Tensor | None]:
    """Returns the weight and bias of the layer's next call, which must do nothing but convolve."""
    _require_plain(conv)
    if conv._forward_pre_hooks or is_parametrized(conv):
        weight, bias = _next_weights(conv)
        for one, again in zip((weight, bias), _next_weights(conv), strict=True):
            if one is not None and again is not None and not one.allclose(again, equal_nan=True):
                raise ValueError(
                    "Int8Conv2d: conv draws its weights at random for each call, but fixed ones "
                    "are expected. Call conv.eval() first."
                )
    else:
        weight, bias = conv.weight, conv.bias
    if not weight.is_floating_point():
        raise TypeError(_check.complaint("conv.weight's dtype", weight.dtype, "a float type"))
    if weight.dim() != 4:
        raise ValueError(_check.complaint("conv.weight's shape", list(weight.shape), "a 4-D one"))
    return weight, bias


def options_of(conv: nn.Conv2d, weight: Tensor) -> dict[str, Any]:
    """Returns the arguments that build an Int8Conv2d like `conv`.

    The sizes are read from the weight, since pruning channels leaves the layer's attributes stale.
    """
    outputs, inputs, *kernel_size = weight.shape
    options = {name: getattr(conv, name) for name in _OPTIONS}
    if conv.padding_mode != "zeros" and not isinstance(conv.padding, str):
        # Such a layer pads as it was built to, whatever its `padding` says now.
        width, _, height, _ = conv._reversed_padding_repeated_twice
        options["padding"] = height, width
    sizes = {"in_channels": inputs * conv.groups, "out_channels": outputs}
    return options | sizes | {"kernel_size": tuple(kernel_size), "device": weight.device}


def extremes(data: Any, check_shape: Callable[[str, torch.Size], None]) -> Tensor:
    """Returns the least and the greatest value of every batch, in one flat tensor."""
    expected = "a Tensor, or an iterable of them or of (input, label) pairs"
    if not (is_array(data) or isinstance(data, Iterable)):
        raise TypeError(_check.complaint("calibration_data's type", type(data), expected))
    found = []
    for item in [data] if is_array(data) else data:
        batch = item[0] if isinstance(item, (tuple, list)) and item else item
        batch = _check.array("calibration_data", batch, expected)
        if not batch.is_floating_point():
            raise TypeError(
                _check.complaint("calibration_data's dtype", batch.dtype, "a float type")
            )
        check_shape("calibration_data", batch.shape)
        if batch.numel():
            found.append(finite(_check, "calibration_data", torch.stack(batch.detach().aminmax())))
    if not found:
        raise ValueError("Int8Conv2d: calibration_data is empty, but some inputs are expected")
    return torch.cat(found)
