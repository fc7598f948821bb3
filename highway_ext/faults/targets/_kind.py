"""What a file in this folder says about its kind of layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._places import Places, Source


class LayerKind(NamedTuple):
    layer_type: type[nn.Module]
    description: str  # for messages, such as "a Conv2d"
    # Given a layer, returns what is known of its sites before it is called, or None if nothing is.
    foresee: Callable[[Any], Places | None]
    # Given a layer and the call that it offers, shows the call's Places to the Source, and returns
    # the call's result with the faults that the Source gives.
    run: Callable[[Any, Any, Source], Tensor]
    # Given a layer, returns why it cannot take faults whatever its input is, or None if it can.
    why_unsuited: Callable[[Any], str | None] = lambda layer: None
