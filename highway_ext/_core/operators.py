"""What every family's wrappers of its operators need."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from . import torch_private
from .loader import native  # noqa: F401  (loading it registers the operators)

_Function = TypeVar("_Function", bound=Callable[..., Any])

operators = torch.ops.highway_ext

# The schemas declare a dtype as an int: see csrc/common/numbered_dtypes.h. Callers pass a dtype.
_DTYPES = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 15: torch.bfloat16, 27: torch.uint16},
}


def as_dtype(value: Any) -> Any:
    """Turns a dtype argument that has been through the dispatcher back into a dtype."""
    if isinstance(value, int) and value not in _DTYPES:
        raise TypeError(
            f"dtype has the number {value}, but one of {[*_DTYPES.values()]} is expected"
        )
    return _DTYPES.get(value, value)


def is_tracked(*tensors: Tensor | None) -> bool:
    """Whether a call must go through its autograd Function, which also refuses forward mode."""
    if torch_private.is_forward_mode():
        return True
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def call_untracked(operator: Any, *inputs: Any, **options: Any) -> Any:
    """Calls an operator without its autograd kernel, when no derivative is wanted from that.

    The kernel would do nothing, but it is written in Python, and costs as much as a launch.
    """
    if torch.compiler.is_compiling():
        return operator(*inputs, **options)
    with torch_private.below_autograd():
        return operator(*inputs, **options)


def untraced(function: _Function) -> _Function:
    """Hides a function from torch.compile, without importing the compiler unless it is running."""
    if torch.compiler.is_dynamo_compiling():
        return cast(_Function, torch.compiler.disable(function))
    return function


def require_one_device(caller: str, name: str, tensor: Tensor, **others: Tensor | None) -> None:
    """Refuses mixed devices in a fake kernel, which gets any call that has one meta tensor."""
    for other_name, other in others.items():
        if other is not None and other.device != tensor.device:
            raise ValueError(
                f"{caller}: {other_name} is on {other.device}, but {name} is on {tensor.device}"
            )
