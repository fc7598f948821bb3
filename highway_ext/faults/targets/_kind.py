"""What a file in this folder says about its kind of layer."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...conv._functions import Call
from .._places import Places, Source


class LayerKind(NamedTuple):
    """A kind of layer that runs on our kernels, and offers its calls."""

    layer_type: type[nn.Module]
    # Given a layer, returns what is known of its sites before it is called, or None if nothing is.
    foresee: Callable[[Any], Places | None]
    # Given a layer and the call that it offers, shows the call's Places to the Source, and returns
    # the call's result with the faults that the Source gives.
    run: Callable[[Any, Any, Source], Tensor]
    # Given a layer, returns why it cannot take faults whatever its input is, or None if it can.
    why_unsuited: Callable[[Any], str | None] = lambda layer: None


class Sums(NamedTuple):
    """How the sums behind a layer's outputs are computed again, as chains of our convolution."""

    steps: int
    # Given the input with its batch, the weight and the bias, returns a call whose output is
    # [batch, features, 1, places].
    call: Callable[[Tensor, Tensor, Tensor | None], Call]
    has_features_last: bool  # in the layer's own output


class ModuleKind(NamedTuple):
    """A kind of layer that stays on its own kernels. Each function is given the layer first."""

    matches: Callable[[nn.Module], bool]
    # Given the input, returns which of its dimensions is the batch, or None if none is.
    batch_dim: Callable[[Any, Tensor], int | None] = lambda layer, input: 0 if input.dim() else None
    # The first tensor of the output has its batch where the input has. The others have it here.
    later_batch_dim: int = 0
    sums: Callable[[Any], Sums | None] = lambda layer: None
    # If it keeps its parameters in a second place, this brings a shallow copy of it up to date.
    refresh: Callable[[Any], None] | None = None


def class_names(layer: nn.Module) -> set[str]:
    """Names the layer's class and its bases as "package.Class", since we cannot import some."""
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(layer).__mro__}
