from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._core.array_types import Array

def backward(
    weight_size: Sequence[int],
    grad_output: Tensor,
    input: Tensor,
    padding: int | Sequence[int],
    stride: int | Sequence[int],
    dilation: int | Sequence[int],
    groups: int,
    benchmark: bool | None,
    deterministic: bool | None,
    allow_tf32: bool | None = None,
) -> Tensor: ...
def backward_input(
    input_size: Sequence[int],
    grad_output: Tensor,
    weight: Tensor,
    padding: int | Sequence[int],
    stride: int | Sequence[int],
    dilation: int | Sequence[int],
    groups: int,
    benchmark: bool | None,
    deterministic: bool | None,
    allow_tf32: bool | None = None,
) -> Tensor: ...
def computeHistogram(tensor: Array, bins: int = 256) -> Tensor: ...
def matchHistogram(features: Array, histogram: Array) -> None: ...
def to_dlpack_with_device_id(tensor: Tensor, device_id: int) -> Any: ...

# Everything else in this module is private.
def _open_capsule(capsule: Any) -> tuple[Tensor, list[int], bool | None]: ...
def _ignore_captures_in_this_thread() -> None: ...
def __getattr__(name: str) -> Any: ...
