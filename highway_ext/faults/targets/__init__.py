"""What each kind of layer does with a fault. A new kind is one file here, listed in `_KINDS`."""

from torch import nn

from ..._sites.protocol import OffersSites
from . import _conv2d, _int8, _linear
from ._kind import LayerKind

_KINDS = (_conv2d.KIND, _linear.KIND, _int8.KIND)
_TYPES = tuple(kind.layer_type for kind in _KINDS)


def has_kind(module: nn.Module) -> bool:
    """Returns whether the module is of a kind that can take faults, instrumented or not."""
    return isinstance(module, _TYPES)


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
    *others, last = (kind.description for kind in _KINDS)
    return f"it is a {type(module).__name__}, and not {', '.join(others)} or {last}"


def takes_faults(module: nn.Module) -> bool:
    """Returns whether the module takes faults as it is, as instrumented and int8 layers do."""
    return isinstance(module, OffersSites) and not why_no_faults(module)
