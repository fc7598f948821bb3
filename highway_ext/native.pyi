"""The compiled module, with the functions that older scripts call."""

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
) -> Tensor:
    """Computes what `conv_backward_weight` does. Here padding comes before stride.

    Args:
        weight_size: the weight's shape.
        grad_output: the gradient with respect to the convolution's output.
        input: the convolution's input.
        padding: the convolution's: a number, or one for each dimension.
        stride: likewise.
        dilation: likewise.
        groups: the convolution's number of groups.
        benchmark: whether cuDNN times its algorithms first. None takes PyTorch's current setting.
        deterministic: whether cuDNN must give repeatable bits. None takes the current setting.
        allow_tf32: whether cuDNN may round float32 to TF32. None takes the current setting.

    Returns:
        The gradient, of shape `weight_size`.

    Example:
        >>> image, grad = torch.ones(1, 1, 3, 3), torch.ones(1, 1, 2, 2)
        >>> native.backward((1, 1, 2, 2), grad, image, 0, 1, 1, 1, False, True).flatten()
        tensor([4., 4., 4., 4.])
    """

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
) -> Tensor:
    """Computes what `conv_backward_input` does. Here padding comes before stride.

    Args:
        input_size: the input's shape.
        grad_output: the gradient with respect to the convolution's output.
        weight: the convolution's weight.
        padding: the convolution's: a number, or one for each dimension.
        stride: likewise.
        dilation: likewise.
        groups: the convolution's number of groups.
        benchmark: whether cuDNN times its algorithms first. None takes PyTorch's current setting.
        deterministic: whether cuDNN must give repeatable bits. None takes the current setting.
        allow_tf32: whether cuDNN may round float32 to TF32. None takes the current setting.

    Returns:
        The gradient, of shape `input_size`.

    Example:
        >>> ones = torch.ones(1, 1, 1, 2)
        >>> native.backward_input((1, 1, 1, 3), ones, ones, 0, 1, 1, 1, False, True).flatten()
        tensor([1., 2., 1.])
    """

def computeHistogram(tensor: Array, bins: int = 256) -> Tensor:
    """Counts each channel's values in equal bins, between its own extremes.

    Args:
        tensor: [channels, ...].
        bins: the number of bins.

    Returns:
        The counts, as float32 [channels, bins].

    Example:
        >>> native.computeHistogram(torch.arange(8.0), 2)
        tensor([[4., 4.]])
    """

def matchHistogram(features: Array, histogram: Array) -> None:
    """Overwrites each value with its matched bin's index, divided by the number of bins.

    Ties are split. A result is below 1, unless a 16-bit dtype rounds it up.

    Args:
        features: [channels, ...], which is changed in place.
        histogram: counts, [channels, bins]. One that is negative or not finite counts as zero, and
            a channel with no positive count is left unchanged.

    Example:
        >>> features = torch.tensor([[3.0, 0.0, 2.0, 1.0]])
        >>> native.matchHistogram(features, torch.ones(1, 4))
        >>> features.tolist()
        [[0.75, 0.0, 0.5, 0.25]]
    """

def to_dlpack_with_device_id(tensor: Tensor, device_id: int) -> Any:
    """Exports a tensor through DLPack, with its memory on a chosen GPU.

    Args:
        tensor: it is shared if it is on that GPU, and otherwise copied there.
        device_id: the GPU's index.

    Returns:
        A classic `dltensor` capsule.

    Example:
        >>> if torch.cuda.is_available():
        ...     capsule = native.to_dlpack_with_device_id(torch.ones(2), 0)
        ...     assert torch.from_dlpack(capsule).device == torch.device("cuda:0")
    """

# Everything else in this module is private.
def _open_capsule(capsule: Any) -> tuple[Tensor, list[int], bool | None]: ...
def _ignore_captures_in_this_thread() -> None: ...
def _histogram_distance(x: Tensor, target: Tensor) -> Tensor: ...
def __getattr__(name: str) -> Any: ...
