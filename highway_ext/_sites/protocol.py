"""The protocol by which a layer offers its sites, which is all that a layer knows about faults.

A layer inherits `OffersSites`. When `_must_offer_call()` is true, it packs its operands into a
`Call` and returns `_offer_call(call)` instead of computing the result itself. What a fault then
does to that kind of call is written in `faults/targets/`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from torch import Tensor

from .._core.torch_private import never_compiled
from .fault import Fault

UNTRACEABLE = "a layer with faults or a checksum cannot be traced"

Pad = Callable[[Tensor], Tensor]


class Call(Protocol):
    """The operands of one call of a layer. Each family has its own NamedTuple for them."""

    def run(self) -> Tensor:
        """Computes the result without faults."""


class FaultHook(Protocol):
    """Computes a layer's calls in its place. All threads share one hook."""

    def is_on(self) -> bool:
        """Returns whether the current thread has faults for the layer."""

    def run(self, layer: Any, call: Any) -> Tensor:
        """Computes the result with the faults that are due."""

    def note_padding(self, padded: Tensor, input: Tensor, pad: Pad) -> None:
        """Learns that the layer made the operand `padded` as `pad(input)`."""

    def refuse(self, layer: Any, reason: str) -> NoReturn:
        """Raises an error for a call that the layer could not offer."""


class Observer(Protocol):
    """Sees a layer's calls in every thread, and changes nothing."""

    def __call__(self, call: Any, output: Tensor) -> None:
        """Is given the operands without faults, and the output with them."""

    def note_missed(self, layer: Any, reason: str) -> None:
        """Learns of a call that the layer could not offer."""


class OffersSites:
    """The base of every layer that takes faults. Only `highway_ext.faults` sets its attributes."""

    _fault_hook: FaultHook | None = None  # It is None while no thread has faults for the layer.
    _checksum: Observer | None = None  # Pickles and campaign files depend on this name.

    def _must_offer_call(self) -> bool:
        """Returns whether the layer must offer the call that this thread is making."""
        hook = self._fault_hook
        return self._checksum is not None or (hook is not None and hook.is_on())

    @never_compiled
    def _offer_call(self, call: Call) -> Tensor:
        """Returns the call's result, with any faults that are due."""
        hook = self._fault_hook
        output = hook.run(self, call) if hook is not None and hook.is_on() else call.run()
        if self._checksum is not None:
            self._checksum(call, output)
        return output

    def _report_padding(self, padded: Tensor, input: Tensor, pad: Pad) -> None:
        """Says that the layer has padded its input itself, and will offer `padded` in its place."""
        if (hook := self._fault_hook) is not None and hook.is_on() and padded is not input:
            hook.note_padding(padded, input, pad)

    def _decline_call(self, reason: str, output: Tensor) -> None:
        """Says that the layer has computed `output` in a way that offers no sites."""
        if (hook := self._fault_hook) is not None and hook.is_on():
            hook.refuse(self, reason)
        if self._checksum is not None and output.numel():
            self._checksum.note_missed(self, reason)


@functools.singledispatch
def run_with_faults(call: Call, faults: Sequence[Fault]) -> Tensor:
    """Serves a function that is given its faults as an argument, as `conv2d` is.

    The file in `faults/targets/` that handles this type of call registers the implementation.
    """
    raise TypeError(f"no fault target is registered for a {type(call).__qualname__}")
