"""SciPy's `signal.convolve2d` of 8-bit values, for NumPy, CuPy and torch arrays."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._arguments import Checks
from .._int8.arguments import BYTES
from .._int8.functions import convolve
from ._arrays import as_kind_of, as_tensor

__all__ = ["convolve2d"]

_check = Checks("convolve2d")


def _as_matrix(name: str, array: Any) -> Tensor:
    tensor = as_tensor(_check, name, array).detach()
    if tensor.is_complex():
        raise TypeError(_check.complaint(f"{name}'s dtype", tensor.dtype, "a real one"))
    if tensor.dim() != 2 or tensor.numel() == 0:
        expected = "[height, width], with at least one value,"
        raise ValueError(_check.complaint(f"{name}'s shape", list(tensor.shape), expected))
    return tensor


def _as_bytes(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype in BYTES:
        return tensor
    # float32 rounds a large integer, but not into the range.
    values = tensor if tensor.dtype == torch.float64 else tensor.float()
    wrong = values != values.round().clamp(-128, 255)
    if wrong.any():
        index = wrong.nonzero()[0].tolist()
        found, expected = tensor[tuple(index)].item(), "a whole number that fits int8 or uint8"
        raise ValueError(_check.complaint(f"{name}{index}", found, expected))
    low, high = (int(extreme) for extreme in values.aminmax())
    if low < 0 and high > 127:
        expected = "one within int8's -128 to 127 or uint8's 0 to 255"
        raise ValueError(_check.complaint(f"{name}'s range", (low, high), expected))
    return values.to(torch.uint8 if high > 127 else torch.int8)


def _slide(image: Tensor, kernel: Tensor, padding: list[int]) -> Tensor:
    tensors = image[None], kernel.flip(0, 1)[None, None], None, None
    return convolve(_check, tensors, (1, padding, 1, 1), (None,) * 8)[0]


def _sums(image: Tensor, kernel: Tensor, mode: str) -> Tensor:
    # Convolution commutes, and the smaller array makes the shallower filter.
    swapped = kernel.numel() > image.numel()
    larger, smaller = (kernel, image) if swapped else (image, kernel)
    rows, columns = smaller.shape
    if mode == "valid":
        if rows > larger.shape[0] or columns > larger.shape[1]:
            raise ValueError(
                f"convolve2d: image has shape {list(image.shape)} and kernel {list(kernel.shape)}, "
                "but mode 'valid' expects one to be at least as large as the other both ways"
            )
        return _slide(larger, smaller, [0, 0])
    if mode == "same" and not swapped:
        return _slide(image, kernel, [rows // 2, columns // 2, (rows - 1) // 2, (columns - 1) // 2])
    full = _slide(larger, smaller, [rows - 1, columns - 1])
    if mode == "full":
        return full
    top, left = ((size - 1) // 2 for size in kernel.shape)
    return full[top : top + rows, left : left + columns].contiguous()


def convolve2d(image: Any, kernel: Any, mode: str = "full") -> Any:
    """The true convolution, with the kernel flipped, of two matrices of int8 or of uint8 values.

    They may have any real dtype, and are checked, which waits for the GPU. `mode` is `"full"`,
    `"same"` or `"valid"`. The result is the same kind of array as `image`, on its device. The sums
    are exact: they come as int32, or rounded to the wider float type if either array has one.

    Example:
        >>> convolve2d(np.array([[1, 2, 3]]), np.array([[1, -1]]))
        array([[ 1,  1,  1, -3]], dtype=int32)
    """
    mode = _check.choice("mode", mode, ("full", "same", "valid"))
    x, weight = _as_matrix("image", image), _as_matrix("kernel", kernel)
    sums = _sums(_as_bytes("image", x), _as_bytes("kernel", weight).to(x.device), mode)
    floats = [tensor.dtype for tensor in (x, weight) if tensor.is_floating_point()]
    return as_kind_of(image, sums.to(functools.reduce(torch.promote_types, floats, torch.int32)))
