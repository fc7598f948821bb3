"""Keeps a module whole under torch.fx, which does that by itself only for torch.nn's own."""

from itertools import chain
from typing import Any

from torch import fx, nn

from .._core import torch_private
from .._core.arguments import Checks

_UNPATCHED_CALL = nn.Module.__call__


class Leaf(nn.Module):
    """Becomes one `call_module` node. So its hooks and its mode take effect when the graph runs."""

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if nn.Module.__call__ is not _UNPATCHED_CALL:  # fx replaces it while it traces.
            # If the arguments are all constants, only a parameter shows the tracer.
            parameters = (getattr(self, name) for name in self._parameters)
            for value in chain(torch_private.tree_leaves((args, kwargs)), parameters):
                if isinstance(value, fx.Proxy) and isinstance(value.tracer, fx.Tracer):
                    path = value.tracer.path_of_module(self)
                    return value.tracer.create_proxy("call_module", path, args, kwargs)
        return super()._call_impl(*args, **kwargs)


def refuse_proxy(check: Checks, input: object) -> None:
    if isinstance(input, fx.Proxy):
        raise TypeError(
            f"{check.caller}: input is a torch.fx Proxy, but a Tensor is expected. As with "
            "nn.LSTM, trace a module that calls the layer, and not the layer itself or its forward."
        )
