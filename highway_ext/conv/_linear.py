"""InstrumentableLinear."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from .._core import torch_private
from .._core.arguments import FLOAT_DTYPES, is_dense
from .._core.loader import BUILT
from .._core.stored import stored_as
from .._sites.protocol import UNTRACEABLE
from ._layer import InstrumentableLayer, change_class

# The limits of csrc/common/images.h.
_MAX_CHANNELS, _MAX_WEIGHTS, _MAX_PIXELS = 2**20, 2**30, 2**30
_UNHOOKED = InstrumentableLayer()


def why_weight_unsuited(weight: Tensor) -> str | None:
    """Returns why `conv2d` cannot take a Linear layer's weight, or None if it can."""
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    if not is_dense(weight) or _is_wrapper(weight):
        return "its weight is not a dense tensor"
    if (
        weight.dim() != 2
        or not 0 < weight.numel() <= _MAX_WEIGHTS
        or max(weight.shape) > _MAX_CHANNELS
    ):
        return f"its weight has shape {list(weight.shape)}"
    return None


def _is_wrapper(tensor: Tensor) -> bool:
    """Returns whether it is a quantized or distributed tensor, which our operators cannot read."""
    return not torch.compiler.is_compiling() and hasattr(tensor, "__tensor_flatten__")


def _why_unsuited(input: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Returns why `conv2d` cannot take this call, which is then left to `F.linear`, or None."""
    if reason := why_weight_unsuited(weight):
        return reason
    if not isinstance(input, Tensor) or not is_dense(input):
        return "its input is not a dense tensor"
    if not (input.is_cpu or input.is_meta or (input.is_cuda and not BUILT["why_cpu_only"])):
        return f"its input is on {input.device}"
    if input.shape[-1:] != weight.shape[1:] or 0 in input.shape[1:]:
        return "its input has the wrong shape, or no tokens"
    if bias is not None and bias.shape != weight.shape[:1]:
        return "its bias is broadcast"
    if torch.compiler.is_compiling():  # Comparing a traced size would put a bound on it.
        return None
    if input.numel() > _MAX_PIXELS * weight.shape[1]:
        return f"its input has over {_MAX_PIXELS} tokens"
    if torch_private.is_forward_mode() or _is_under_func_grad():
        return "conv2d has no derivative in forward mode or under torch.func"
    return None


def _is_under_func_grad() -> bool:
    transforms = torch_private.transforms() or ()
    return any(each.key() == torch_private.grad_transform for each in transforms)


@stored_as("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` on `conv2d`. A graph from torch.fx holds a call of this function."""
    return linear_in(_UNHOOKED, input, weight, bias)


def linear_in(layer: InstrumentableLayer, input: Any, weight: Any, bias: Any = None) -> Tensor:
    """Computes the layer's `F.linear` as a 1x1 convolution of [batch, in_features, 1, tokens]."""
    if isinstance(input, Proxy) or isinstance(weight, Proxy):
        if layer._must_offer_call():
            raise torch.fx.proxy.TraceError(UNTRACEABLE)
        return handle_torch_function(linear, (input, weight), input, weight, bias)
    if reason := _why_unsuited(input, weight, bias):
        output = F.linear(input, weight, bias)
        layer._decline_call(reason, output)
        return output
    tokens = input.shape[1:-1]
    batch = input.shape[0] if input.dim() > 1 else 1
    pixels = input.reshape(batch, 1, math.prod(tokens), input.shape[-1]).permute(0, 3, 1, 2)
    output = layer._run_chains(pixels, weight[:, :, None, None], bias, tokens=tokens)
    return output.permute(0, 2, 3, 1).contiguous().view(*input.shape[:-1], weight.shape[0])


class InstrumentableLinear(InstrumentableLayer, nn.Linear):
    """`nn.Linear`, with the same arguments and state dict, computed by `highway_ext.conv2d`.

    Each output is one chain over the input features, so its bits do not depend on the batch. Call
    it as `layer(input)`, with [..., in_features]. A call that `conv2d` cannot take, such as one
    with a sparse input, is left to `F.linear` and takes no faults.

    Args:
        in_features: the size of the input's last dimension.
        out_features: the size of the output's last dimension.
        bias: whether the layer adds a bias.
        device: where the parameters are made.
        dtype: float16, bfloat16, float32 or float64.

    Returns:
        A call returns [..., out_features].

    Example:
        >>> layer, tokens = InstrumentableLinear(300, 8), torch.randn(4, 5, 300)
        >>> torch.equal(layer(tokens)[2, 1], layer(tokens[2, 1]))
        True
    """

    _computes_as = nn.Linear  # the torch.nn class whose function this layer computes
    _original_class = nn.Linear  # the class that `instrument` replaces with this one

    def forward(self, input: Tensor) -> Tensor:
        return linear_in(self, input, self.weight, self.bias)

    def _uninstrumented(self) -> nn.Module:
        """Gives the layer back the class that it had before `instrument`, and returns it."""
        # A user's own subclass inherits `_original_class`, but has replaced nothing.
        change_class(self, lambda current: vars(current).get("_original_class", current))
        return self
