"""What the tools that convert whole models need."""

import copy
import itertools
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from . import torch_private
from .arguments import Checks

Model = TypeVar("Model", bound=nn.Module)
# These set a weight or a bias from the module's own tensors, whatever the input is.
WEIGHT_HOOKS = BasePruningMethod, SpectralNorm, WeightNorm


def tensors_in(structure: Any) -> list[Tensor]:
    if isinstance(structure, Tensor):
        return [structure]
    return [leaf for leaf in torch_private.tree_leaves(structure) if isinstance(leaf, Tensor)]


def version_of(value: Any) -> int:
    """Counts a tensor's changes in place. An inference tensor, or any other value, gives 0."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else 0


def copy_of(model: Model) -> Model:
    # A tensor that a hook or a forward has computed from the parameters would refuse to be copied.
    # Most attributes are empty tables of hooks, which would take most of the search's time.
    values = [v for m in model.modules() for v in vars(m).values() if not isinstance(v, dict) or v]
    held = tensors_in(values)
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in held if not t.is_leaf})


def refreshed(holder: Any) -> Any:
    """Brings the weights of a module that is never called up to date, and returns the module.

    The older `weight_norm`, `spectral_norm` and pruning compute a weight in a hook, on each call.
    """
    for hook in holder._forward_pre_hooks.values():
        if isinstance(hook, WEIGHT_HOOKS):
            hook(holder, ())
    return holder


def modules_named(
    check: Checks, name: str, model: nn.Module, selection: Any, prefix: str = ""
) -> list[nn.Module]:
    """`selection` is a module's name, with or without `prefix`, or its class, or many of them."""
    named = dict(model.named_modules(remove_duplicate=False))
    prefixed = dict(model.named_modules(prefix=prefix, remove_duplicate=False))
    found = []
    many = isinstance(selection, Iterable) and not isinstance(selection, (str, type))
    for entry in selection if many else [selection]:
        if isinstance(entry, type) and issubclass(entry, nn.Module):
            found += [module for module in named.values() if isinstance(module, entry)]
        elif not isinstance(entry, str):
            raise TypeError(
                check.complaint(f"an entry of {name}", entry, "a module's name or class")
            )
        elif (module := named.get(entry, prefixed.get(entry))) is not None:
            found.append(module)
        else:
            expected = "a name from model.named_modules()"
            raise ValueError(check.complaint(f"an entry of {name}", entry, expected))
    return found


def device_of(model: nn.Module, otherwise: torch.device) -> torch.device:
    return next((t.device for t in itertools.chain(model.parameters(), model.buffers())), otherwise)


def require_eval(check: Checks, model: nn.Module) -> None:
    check.module("model", model)
    for name, module in model.named_modules():
        if module.training:
            which = f"the model's module {name!r}" if name else "the model"
            raise ValueError(
                f"{check.caller}: {which} is in training mode: call model.eval() first"
            )
