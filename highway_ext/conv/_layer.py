"""What the two instrumentable layers share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn.utils import parametrize

from .._core.stored import Versioned
from .._core.torch_private import never_compiled
from .._sites.hooks import Tappable
from .._sites.places import Places
from ._arguments import Integers
from ._functions import OPERATOR, conv2d, operands
from ._strikes import Call, Padded, strike

# The attribute in which a tensor that a layer's own code has padded holds a Padded.
PADDED = "_highway_ext_padded"
UNTRACEABLE = "a layer with faults or a checksum cannot be traced"


class InstrumentableLayer(Versioned, Tappable):
    _checksum: Callable[[Call, Tensor], None] | None = None  # sees the clean call, and its output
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
        padded: Padded | None = None,
        tokens: Sequence[int] | None = None,
    ) -> Tensor:
        given = input, weight, bias, stride, padding, dilation, groups
        if self._checksum is None and (self._fault_sources is None or self._tap is None):
            return conv2d(*given)
        return self._run_watched(given, padded, tokens)

    @never_compiled
    def _run_watched(
        self, given: tuple[Any, ...], padded: Padded | None, tokens: Sequence[int] | None
    ) -> Tensor:
        if isinstance(given[0], Proxy):
            raise torch.fx.proxy.TraceError(UNTRACEABLE)
        call = Call(*operands(*given))
        if (tap := self._tap) is None:
            output = OPERATOR(*call)
        else:
            padded = padded or getattr(call.input, PADDED, None)
            output = strike("inject", call, tap, padded, tokens)
        if self._checksum is not None:
            self._checksum(call, output)
        return output

    def _foreseen_places(self) -> Places | None:
        layer: Any = self
        weight = layer._parameters.get("weight")  # Computing one may change the layer's state.
        if weight is None or nn.parameter.is_lazy(weight) or self._is_redirected:
            return None
        outputs, inputs = weight.shape[:2]
        if weight.dim() == 2:
            ends: Any = (..., inputs), (..., outputs)
        else:
            ends = (inputs * layer.groups, None, None), (outputs, None, None)
        has_bias = layer._parameters.get("bias", True) is not None
        return Places.of_chain(weight.shape, has_bias, ends[0], ends[1], weight.dtype, None)


def change_class(layer: nn.Module, change: Callable[[Any], type]) -> None:
    """Changes only the class, so parameters, hooks and references to the layer all stay."""
    current: type = type(layer)
    if not parametrize.is_parametrized(layer):
        layer.__class__ = change(current)
        return
    # PyTorch keeps the parametrized tensors on a class of their own, just above the real one.
    base = change(current.__bases__[0])
    layer.__class__ = type(f"Parametrized{base.__name__}", (base,), dict(vars(current)))
