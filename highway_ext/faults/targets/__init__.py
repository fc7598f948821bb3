"""What each kind of layer does with a fault. A new kind is one file here, and an entry below."""

import torch
from torch import nn

from ..._sites.fault import SITES
from ..._sites.protocol import OffersSites
from ..._sites.sites import Site
from .._parameters import site_of
from . import _attention, _bilinear, _conv2d, _convolution, _gpt2, _int8, _linear, _recurrent
from ._kind import LayerKind, ModuleKind

_KINDS = (_conv2d.KIND, _linear.KIND, _int8.KIND)
_TYPES = tuple(kind.layer_type for kind in _KINDS)
_MODULE_KINDS = (
    _convolution.KIND,
    _gpt2.KIND,
    _attention.KIND,
    _recurrent.KIND,
    _recurrent.CELL_KIND,
    _bilinear.KIND,
)
_ANY_MODULE = ModuleKind(lambda layer: True)


def has_kind(module: nn.Module) -> bool:
    """Returns whether the module is of a kind that runs on our kernels, once it is instrumented."""
    return isinstance(module, _TYPES)


def module_kind_of(module: nn.Module) -> ModuleKind:
    """Returns how a module takes faults on its own kernels."""
    return next((kind for kind in _MODULE_KINDS if kind.matches(module)), _ANY_MODULE)


def multiplies(module: nn.Module) -> bool:
    """Returns whether the module is of a kind that multiplies by weights."""
    return has_kind(module) or module_kind_of(module) is not _ANY_MODULE


def stays_on_own_kernels(module: nn.Module) -> bool:
    """Returns whether the module multiplies by weights, and takes faults without our kernels."""
    return multiplies(module) and not has_kind(module)


def kind_of(layer: nn.Module) -> LayerKind:
    """Returns the kind of a layer that `has_kind`."""
    for kind in _KINDS:
        if isinstance(layer, kind.layer_type):
            return kind
    raise TypeError(f"there is no fault target for a {type(layer).__name__}")


def why_no_faults(module: nn.Module) -> str | None:
    """Returns why the module cannot take faults even when instrumented, or None if it can."""
    if has_kind(module):
        return kind_of(module).why_unsuited(module)
    return "it is TorchScript" if isinstance(module, torch.jit.ScriptModule) else None


def can_share(module: nn.Module, parameter: str, site: Site) -> bool:
    """Returns whether a fault in another layer's weight or bias can be in this parameter too."""
    is_same_site = parameter == SITES[site] if has_kind(module) else site_of(parameter) == site
    return is_same_site and not why_no_faults(module)


def takes_faults(module: nn.Module) -> bool:
    """Returns whether the module offers its calls, as instrumented and int8 layers do."""
    return isinstance(module, OffersSites) and not why_no_faults(module)
