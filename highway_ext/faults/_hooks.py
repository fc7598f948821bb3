"""The fault hook, which connects a layer to its target and to each thread's sources of faults."""

from contextlib import AbstractContextManager
from typing import Any, NoReturn

import numpy as np
from torch import Tensor, nn

from .._core.torch_private import never_compiled
from .._sites.protocol import Pad
from ._attachments import Attachment
from ._padding import Padding, remember_padding
from ._places import NO_ROWS, Places, Source, joined_rows
from .targets import kind_of


class _FaultHook(Attachment):
    """Implements the protocol's FaultHook. A thread's entries are its Sources."""

    def is_on(self) -> bool:
        return bool(self.thread.entries)

    def run(self, layer: nn.Module, call: Any) -> Tensor:
        return kind_of(layer).run(layer, call, self.rows)

    @never_compiled
    def note_padding(self, padded: Tensor, input: Tensor, pad: Pad) -> None:
        remember_padding(padded, Padding(input, pad))

    def refuse(self, layer: nn.Module, reason: str) -> NoReturn:
        raise ValueError(f"inject: {layer!r} cannot take faults, since {reason}")

    def rows(self, places: Places) -> np.ndarray:
        """Joins the faults of all this thread's sources, the oldest source first."""
        found = [rows for source in tuple(self.thread.entries) if len(rows := source(places))]
        if len(found) > 1:
            found = [joined_rows(found)]
        return places.drawn(found[0]) if found else NO_ROWS

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the layer gets None in place of the hook."""
        return type(None), ()


def is_hooked(layer: nn.Module) -> bool:
    """Returns whether this thread has a source of faults for the layer."""
    hook = vars(layer).get("_fault_hook")
    return hook is not None and hook.is_on()


def source_of(layer: nn.Module) -> Source:
    """Returns the Source that joins all of this thread's, for a layer that is `hooked`."""
    return vars(layer)["_fault_hook"].rows


def hooked(layer: nn.Module, source: Source) -> AbstractContextManager[None]:
    """Inside the `with` block, `source` gives faults to this thread's calls of the layer."""
    return _FaultHook.holding(layer, "_fault_hook", source)
