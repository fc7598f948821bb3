"""restrict_ranges."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.arguments import Checks
from ..._core.batches import batches
from ..._core.models import Model, modules_named
from ...conv._instrument import instrumented_copy
from ..targets import takes_faults
from ._bounds import guard_loading, is_float, restrict

Selection = str | type[nn.Module]
_check = Checks("restrict_ranges")


def _extremes(
    model: nn.Module, layers: Iterable[nn.Module], data: Iterable[Tensor]
) -> dict[nn.Module, Tensor | None]:
    """Returns the least and greatest output, in eval mode, of each layer that gives a tensor.

    They are None for a layer whose output is never a float.
    """
    found: dict[nn.Module, Tensor | None] = {}

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        if is_float(output) and output.numel():
            seen = torch.stack(output.aminmax())
            if (earlier := found.get(module)) is not None:
                seen = torch.stack(torch.cat([seen, earlier]).aminmax())
            found[module] = seen
        elif isinstance(output, Tensor) and not is_float(output):
            found.setdefault(module, None)

    modes = {module: module.training for module in model.modules()}
    handles = [layer.register_forward_hook(note) for layer in layers]
    model.eval()
    is_empty = True
    with torch.no_grad():
        for batch in data:
            model(batch)
            is_empty = False
    for handle in handles:
        handle.remove()
    for module, mode in modes.items():
        module.training = mode
    if is_empty:
        raise ValueError(
            "restrict_ranges: calibration_data is empty, but at least one batch is expected"
        )
    return found


def restrict_ranges(
    model: Model,
    calibration_data: Tensor | Iterable[Any],
    *,
    layers: Selection | Iterable[Selection] | None = None,
    margin: float = 0.1,
) -> Model:
    """Returns an instrumented copy in which each layer's output is clamped to its usual range.

    NaN becomes 0, or the bound nearest to it. The bounds are each layer's buffers `range_low` and
    `range_high`. Loading a state dict that has none keeps the model's own.

    Args:
        model: any `nn.Module`. It is left as it was.
        calibration_data: a typical batch, or an iterable of batches or of `(input, label)` pairs.
        layers: names or classes of the modules to clamp. By default, all that take faults.
        margin: each bound moves outwards by this share of its magnitude.

    Returns:
        The copy, which is called as `model` is.

    Example:
        >>> protected = restrict_ranges(torch.nn.Linear(4, 2), torch.randn(100, 4))
        >>> with inject(protected, Fault("", "output", 0, value=1e30)):
        ...     bool(protected(torch.randn(4))[0] < 10)
        True
    """
    if not 0 <= (margin := _check.number("margin", margin)) < math.inf:
        raise ValueError(_check.complaint("margin", margin, "a finite value of 0 or more"))
    twin = instrumented_copy(_check, model)
    if layers is None:
        chosen = [module for module in twin.modules() if takes_faults(module)]
    else:
        chosen = modules_named(_check, "layers", twin, layers)
    data = [calibration_data] if isinstance(calibration_data, Tensor) else calibration_data
    extremes = _extremes(twin, dict.fromkeys(chosen), batches(_check, data, twin))
    if all(seen is None for seen in extremes.values()):
        expected = "one or more that run and return a float tensor"
        raise ValueError(_check.complaint("layers", layers, expected))
    names = {module: name for name, module in twin.named_modules()}
    for module, seen in extremes.items():
        if seen is not None:
            low, high = seen.tolist()
            if not math.isfinite(high - low):
                found = f"the range of {names[module]!r} on calibration_data"
                raise ValueError(_check.complaint(found, (low, high), "a finite one"))
            low, high = low - margin * abs(low), high + margin * abs(high)
            restrict(module, low, high, seen.dtype, seen.device)
    if idle := [names[module] for module in dict.fromkeys(chosen) if module not in extremes]:
        warnings.warn(
            f"restrict_ranges: {idle} are not restricted, since they returned no tensor on "
            "calibration_data",
            stacklevel=2,
        )
    guard_loading(twin)
    return twin
