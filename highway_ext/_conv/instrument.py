"""instrument."""

import warnings

import torch
from torch import nn
from torch.nn.utils import parametrize

from .._arguments import Checks
from .._models import Model, copy_of
from .subclasses import counterpart_of

_check = Checks("instrument")


def _swap(layer: nn.Conv2d) -> None:
    """Changes only the class, so parameters, hooks and references to the layer all stay."""
    current: type = type(layer)
    if not parametrize.is_parametrized(layer):
        layer.__class__ = counterpart_of(current)
        return
    # PyTorch keeps the parametrized tensors on a class of their own, just above the real one.
    base = counterpart_of(current.__bases__[0])
    layer.__class__ = type(f"Parametrized{base.__name__}", (base,), dict(vars(current)))


def _why_doubtful(module: nn.Module) -> str | None:
    """Why the module may still run a convolution that is not ours."""
    if isinstance(module, nn.Conv2d):
        return "its forward was replaced on the instance" if "forward" in vars(module) else None
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript"
    kind = type(module).__name__
    is_leaf = next(module.children(), None) is None
    return (
        kind
        if isinstance(module, nn.modules.conv._ConvNd) or (is_leaf and "Conv" in kind)
        else None
    )


def instrument(model: Model) -> Model:
    """Returns a copy of `model` in which every `nn.Conv2d` is an `InstrumentableConv2d`.

    The copy has the same state dict, hooks, sharing and modes. A subclass of `nn.Conv2d` keeps its
    own code, whose calls of `F.conv2d` become calls of `conv2d`. A warning names any other kind of
    convolution layer, which is left as it is.

    Example:
        >>> instrument(torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3)))[0]
        InstrumentableConv2d(3, 8, kernel_size=(3, 3), stride=(1, 1))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(_check.complaint("model's type", type(model), "an nn.Module"))
    twin = copy_of(model)
    layers = [module for module in twin.modules() if isinstance(module, nn.Conv2d)]
    for layer in layers:
        _swap(layer)

    doubts = [
        f"{name or 'the model'} ({reason})"
        for name, module in twin.named_modules()
        if (reason := _why_doubtful(module))
    ]
    if doubts:
        warnings.warn(f"instrument: these were not instrumented: {', '.join(doubts)}", stacklevel=2)
    elif not layers:
        warnings.warn("instrument: the model has no nn.Conv2d", stacklevel=2)
    return twin
