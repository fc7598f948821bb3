"""Gives any subclass of nn.Conv2d or nn.Linear a counterpart that keeps its behaviour."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._core.operators import operators
from .._core.stored import stored_as
from ._functions import OPERATOR, conv2d
from ._layer import InstrumentableLayer, change_class
from ._linear import InstrumentableLinear, linear, linear_in
from ._module import InstrumentableConv2d

_COUNTERPARTS: dict[type, type] = {nn.Conv2d: InstrumentableConv2d, nn.Linear: InstrumentableLinear}
# A subclass whose forward calls `super().forward` reaches one of these, and not F.conv2d.
_OUR_CONVOLUTIONS = (conv2d, linear, OPERATOR, operators.conv2d_with_faults.default)


class _Redirection(TorchFunctionMode):
    """Makes this thread's calls of F.conv2d, or of F.linear, run on the layer's convolution."""

    def __init__(
        self, layer: InstrumentableLayer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        super().__init__()
        input: Any = next(iter((*args, *kwargs.values())), None)
        self.layer, self.input, self.has_convolved = layer, input, False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        layer, kwargs = self.layer, kwargs or {}
        if func is torch.conv2d and isinstance(layer, nn.Conv2d):
            self.has_convolved = True
            return layer._run_chains(*args, **kwargs)
        if func is F.linear and isinstance(layer, nn.Linear):
            self.has_convolved = True
            return linear_in(layer, *args, **kwargs)
        if func in _OUR_CONVOLUTIONS:
            self.has_convolved = True
        result = func(*args, **kwargs)
        if func is F.pad and args[0] is self.input:
            _, *options = args
            layer._report_padding(result, self.input, lambda x: func(x, *options, **kwargs))
        return result


def _redirected(original: Any) -> Callable[..., Any]:
    """Returns a forward that runs the class's own under a `_Redirection`."""
    function = "F.conv2d" if issubclass(original, nn.Conv2d) else "F.linear"

    @functools.wraps(original.forward)
    def forward(self: InstrumentableLayer, *args: Any, **kwargs: Any) -> Any:
        redirection = _Redirection(self, args, kwargs)
        with redirection:
            output = original.forward(self, *args, **kwargs)
        if not redirection.has_convolved:
            warnings.warn(
                f"instrument: {original.__name__}.forward did not call {function}, so what it "
                "computed was not instrumented",
                stacklevel=2,
            )
        return output

    return forward


@stored_as("new_instrumented_layer")
def _new_instance(original: type) -> nn.Module:
    return object.__new__(counterpart_of(original))


@functools.cache
def counterpart_of(original: Any) -> type[nn.Module]:
    """Returns a subclass of both `original` and InstrumentableConv2d or InstrumentableLinear."""
    if original in _COUNTERPARTS:
        return _COUNTERPARTS[original]
    if issubclass(original, InstrumentableLayer):
        return original
    base = nn.Conv2d if issubclass(original, nn.Conv2d) else nn.Linear
    members: dict[str, Any] = {
        "__module__": __name__,
        "_original_class": original,
        # No module holds the new class under its name, where pickle would look for it.
        "__reduce_ex__": lambda self, _: (_new_instance, (original,), self.__getstate__()),
    }
    methods = "forward", "_conv_forward"
    if any(getattr(original, name, None) is not getattr(base, name, None) for name in methods):
        members |= {"forward": _redirected(original), "_is_redirected": True}
    # A lazy module changes its class at its first call.
    eventual: Any = getattr(original, "cls_to_become", None)
    if eventual is not None:
        members["cls_to_become"] = counterpart_of(eventual)
    return type(f"Instrumentable{original.__name__}", (original, _COUNTERPARTS[base]), members)


def swap(layer: nn.Module) -> None:
    change_class(layer, counterpart_of)


def instrumented_view(layer: nn.Module) -> Any:
    """Returns an instrumented layer that shares every attribute with this one.

    The layer itself keeps its class. If it is already instrumented, it is its own view.
    """
    if isinstance(layer, InstrumentableLayer):
        return layer
    view = object.__new__(type(layer))
    object.__setattr__(view, "__dict__", vars(layer))
    swap(view)
    return view


def forward_on_our_kernel(
    layer: nn.Module,
    replaced: Callable[..., Any] | None,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Calls a layer that is not instrumented as if it were.

    `replaced` is the forward that has been set on the instance, if there is one.
    """
    view = instrumented_view(layer)
    if replaced is None:
        return type(view).forward(view, *args, **kwargs)
    with _Redirection(view, args, kwargs):
        return replaced(*args, **kwargs)
