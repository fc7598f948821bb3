"""The activations that the 8-bit layers fuse. csrc/int8/activations.h computes them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _leaky(x: Tensor, slope: Any) -> Tensor:
    return F.prelu(x, slope) if isinstance(slope, Tensor) else F.leaky_relu(x, slope)


# In the order of Activation there.
_IN_FLOATS: dict[str | None, Callable[..., Tensor]] = {
    None: lambda x: x,
    "relu": torch.relu,
    "relu6": lambda x: x.clamp(0, 6),
    "leaky_relu": _leaky,
    "prelu": _leaky,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "mish": F.mish,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
NAMES = tuple(_IN_FLOATS)


def is_curve(activation: str | None) -> bool:
    """Whether it takes more than bounds on the output."""
    return activation not in NAMES[:3]


def activated(x: Tensor, activation: str | None, negative_slope: Any = None) -> Tensor:
    """Applies it to a float tensor, in plain PyTorch."""
    function = _IN_FLOATS[activation]
    return function(x, negative_slope) if function is _leaky else function(x)
