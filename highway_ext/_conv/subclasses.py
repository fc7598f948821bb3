"""Gives any subclass of nn.Conv2d an instrumentable counterpart that keeps its behaviour."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .functions import OPERATOR, conv2d
from .module import InstrumentableConv2d


class _Redirection(TorchFunctionMode):
    """Sends this thread's calls of F.conv2d to ours."""

    def __init__(self) -> None:
        super().__init__()
        self.has_convolved = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d:
            func = conv2d
        if func is conv2d or func is OPERATOR:
            self.has_convolved = True
        return func(*args, **(kwargs or {}))


def _redirected(original: type[nn.Conv2d]) -> Callable[..., Any]:
    @functools.wraps(original.forward)
    def forward(self: nn.Conv2d, *args: Any, **kwargs: Any) -> Any:
        redirection = _Redirection()
        with redirection:
            output = original.forward(self, *args, **kwargs)
        if not redirection.has_convolved:
            warnings.warn(
                f"instrument: {original.__name__}.forward did not call F.conv2d, so what it "
                "computed was not instrumented",
                stacklevel=2,
            )
        return output

    return forward


def _new_instance(original: type) -> nn.Conv2d:
    """Pickles name this function."""
    return object.__new__(counterpart_of(original))


@functools.cache
def counterpart_of(original: Any) -> type[nn.Conv2d]:
    """A subclass of both `original` and InstrumentableConv2d."""
    if original is nn.Conv2d:
        return InstrumentableConv2d
    if issubclass(original, InstrumentableConv2d):
        return original
    members: dict[str, Any] = {
        "__module__": __name__,
        # No module holds the new class under its name, where pickle would look for it.
        "__reduce_ex__": lambda self, _: (_new_instance, (original,), self.__getstate__()),
    }
    if (original.forward, original._conv_forward) != (nn.Conv2d.forward, nn.Conv2d._conv_forward):
        members["forward"] = _redirected(original)
    # A lazy module changes its class at its first call.
    eventual: Any = getattr(original, "cls_to_become", None)
    if eventual is not None:
        members["cls_to_become"] = counterpart_of(eventual)
    return type(f"Instrumentable{original.__name__}", (original, InstrumentableConv2d), members)
