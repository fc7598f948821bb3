"""`instrument`, which moves a model's Conv2d and Linear layers onto our convolution."""

import warnings
from collections.abc import Callable

import torch
from torch import nn

from .._core import torch_private
from .._core.arguments import Checks
from .._core.models import Model, copy_of
from .._sites.forwards import has_foreign_forward
from .._sites.protocol import OffersSites
from ._linear import why_weight_unsuited
from ._subclasses import swap


def uncalled_layers(model: nn.Module) -> set[nn.Module]:
    """Returns the Linear layers that PyTorch never calls, since it reads their weights directly."""
    return {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}


def why_unsuited(module: nn.Module) -> str | None:
    """Returns why a Linear cannot run on our kernel whatever its input is, or else None."""
    weight = module._parameters.get("weight")
    if isinstance(module, nn.Linear) and weight is not None and not nn.parameter.is_lazy(weight):
        return why_weight_unsuited(weight)
    return None


def _why_doubtful(module: nn.Module) -> str | None:
    """Returns why the module may still run a convolution or product of PyTorch's, or else None."""
    if isinstance(module, OffersSites) and has_foreign_forward(module):
        return "its forward was replaced on the instance"
    if isinstance(module, (OffersSites, nn.Linear)):
        return why_unsuited(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript"
    kind = type(module).__name__
    is_leaf = next(module.children(), None) is None
    return (
        kind if isinstance(module, torch_private.ConvNd) or (is_leaf and "Conv" in kind) else None
    )


def unfuse(model: nn.Module) -> None:
    """Turns off the fused path of PyTorch's encoder layers, which would not call their modules."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0


def instrumented_copy(
    check: Checks, model: Model, is_served: Callable[[nn.Module], bool] = lambda module: False
) -> Model:
    """Does the work of `instrument`. Warnings point at the caller of the function that calls it.

    There is none about a module that `is_served` on its own kernels.
    """
    check.module("model", model)
    twin = copy_of(model)
    uncalled = uncalled_layers(twin)
    refusals: dict[nn.Module, str] = {}
    for module in twin.modules():
        if isinstance(module, (nn.Conv2d, nn.Linear)):
            try:
                if module not in uncalled and not why_unsuited(module):
                    swap(module)
            except TypeError as error:
                refusals[module] = f"its class cannot be extended: {error}"
    unfuse(twin)

    doubts = [
        f"{name or 'the model'} ({reason})"
        for name, module in twin.named_modules()
        if (reason := refusals.get(module) or _why_doubtful(module)) and not is_served(module)
    ]
    if doubts:
        message = f"these were not instrumented: {', '.join(doubts)}"
        warnings.warn(f"{check.caller}: {message}", stacklevel=3)
    elif not any(isinstance(module, OffersSites) or is_served(module) for module in twin.modules()):
        warnings.warn(f"{check.caller}: the model has no nn.Conv2d or nn.Linear", stacklevel=3)
    return twin


def instrument(model: Model) -> Model:
    """Returns a copy of `model` whose `nn.Conv2d` and `nn.Linear` layers run on `conv2d`.

    The copy has the same state dict, hooks, sharing and modes. A subclass keeps its own code, whose
    calls of `F.conv2d` or `F.linear` become calls of `conv2d`. A warning names any other kind of
    convolution layer, which is left as it is.

    Args:
        model: any `nn.Module`. It is left as it was.

    Returns:
        The copy, which is called as `model` is.

    Example:
        >>> instrument(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3)))[0]
        InstrumentableConv2d(3, 8, kernel_size=(3, 3), stride=(1, 1))
    """
    return instrumented_copy(Checks("instrument"), model)
