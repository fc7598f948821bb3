"""What the two instrumentable layers share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils import parametrize

from .._core.stored import Versioned
from .._sites.protocol import UNTRACEABLE, OffersSites
from ._arguments import Integers
from ._functions import Call, conv2d, with_operands


class InstrumentableLayer(Versioned, OffersSites):
    _is_redirected = False  # whether a subclass's own code chooses the operands

    def _run_chains(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Integers = 1,
        padding: Integers | str = 0,
        dilation: Integers = 1,
        groups: int = 1,
        *,
        tokens: Sequence[int] = (),
    ) -> Tensor:
        """Runs `conv2d`, or offers the call to the layer's hooks if it has any."""
        if not self._must_offer_call():
            return conv2d(input, weight, bias, stride, padding, dilation, groups)
        if isinstance(input, Proxy):
            raise torch.fx.proxy.TraceError(UNTRACEABLE)
        call = with_operands(Call, input, weight, bias, stride, padding, dilation, groups)
        return self._offer_call(call._replace(tokens=tokens) if tokens else call)


def change_class(layer: nn.Module, change: Callable[[Any], type]) -> None:
    """Gives the layer the class `change(its class)`.

    Nothing else changes, so parameters, hooks and references to the layer all stay.
    """
    current: type = type(layer)
    if not parametrize.is_parametrized(layer):
        layer.__class__ = change(current)
        return
    # PyTorch keeps the parametrized tensors on a class of their own, just above the real one.
    base = change(current.__bases__[0])
    layer.__class__ = type(f"Parametrized{base.__name__}", (base,), dict(vars(current)))
