"""What every family's wrappers of its operators need."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import (
    loader,  # noqa: F401  (it registers the operators)
    torch_private,
)

_Function = TypeVar("_Function", bound=Callable[..., Any])

operators = torch.ops.highway_ext


def is_tracked(*tensors: Tensor | None) -> bool:
    """Whether a call must go through its Function. In forward mode, that refuses it."""
    if torch_private.is_forward_mode():
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def call_untracked(operator: Any, *inputs: Any) -> Any:
    """Calls an operator whose derivative is not wanted, or is a Function's business.

    Its own autograd kernel would do nothing then, but being Python it costs as much as a launch.
    """
    if torch.compiler.is_compiling():
        return operator(*inputs)
    with torch_private.below_autograd():
        return operator(*inputs)


def untraced(function: _Function) -> _Function:
    """Keeps torch.compile out. As a decorator, `disable` would import the whole compiler."""
    if torch.compiler.is_dynamo_compiling():
        return cast(_Function, torch.compiler.disable(function))
    return function


def require_one_device(caller: str, name: str, tensor: Tensor, **others: Tensor | None) -> None:
    """For fake kernels, to which one meta tensor among real ones is enough to send a call."""
    for other_name, other in others.items():
        if other is not None and other.device != tensor.device:
            raise ValueError(
                f"{caller}: {other_name} is on {other.device}, but {name} is on {tensor.device}"
            )
