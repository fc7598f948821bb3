"""SciPy's `signal.convolve2d` of 8-bit values, for NumPy, CuPy and torch arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arguments import Checks
from ..int8._arguments import BYTES
from ..int8._functions import convolve
from ._arrays import as_kind_of, as_tensor

__all__ = ["convolve2d"]

_check = Checks("convolve2d")

_BOUNDARIES = ("fill", "wrap", "symm", "pad", "circular", "symmetric")  # and SciPy's other names
_MAX_FILL = 2**24  # Every sum then fits float64 exactly.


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


def _as_fill(value: Any) -> int:
    values = np.asarray(value.cpu() if isinstance(value, Tensor) else value)
    # SciPy's callers know these two errors by their first words.
    if values.size != 1:
        raise ValueError(
            "convolve2d: `fillvalue` must be scalar or an array with one element, but its shape "
            f"is {list(values.shape)}"
        )
    fill = values.item()
    if values.dtype.kind not in "biuf" or not abs(fill) <= _MAX_FILL or fill != int(fill):
        raise ValueError(
            "convolve2d: could not cast `fillvalue` directly to the output type: it is "
            f"{fill!r}, but a whole number from {-_MAX_FILL} to {_MAX_FILL} is expected"
        )
    return int(fill)


def _slide(image: Tensor, kernel: Tensor, padding: list[int]) -> Tensor:
    return convolve(_check, image[None], kernel.flip(0, 1)[None, None], padding=padding)[0]


def _sums(image: Tensor, kernel: Tensor, mode: str) -> Tensor:
    # Convolution commutes, and the smaller array makes the shallower filter.
    swapped = kernel.numel() > image.numel()
    larger, smaller = (kernel, image) if swapped else (image, kernel)
    rows, columns = smaller.shape
    if mode == "valid":
        if rows > larger.shape[0] or columns > larger.shape[1]:
            raise ValueError(
                f"convolve2d: in1 has shape {list(image.shape)} and in2 {list(kernel.shape)}, "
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


def _extended(image: Tensor, kernel_shape: torch.Size, mode: str, mirrored: bool) -> Tensor:
    """Adds the border that the kernel reaches, which may be many times as wide as the image."""
    for axis, (size, taps) in enumerate(zip(image.shape, kernel_shape, strict=True)):
        before, after = (taps - 1, taps - 1) if mode == "full" else (taps // 2, (taps - 1) // 2)
        places = torch.arange(-before, size + after, device=image.device)
        places = places % (2 * size if mirrored else size)
        image = image.index_select(axis, torch.minimum(places, 2 * size - 1 - places))
    return image


def _numpy_dtype(tensor: Tensor) -> np.dtype[Any]:
    name = str(tensor.dtype).removeprefix("torch.")
    is_numpys = name in ("float16", "float64") or not tensor.is_floating_point()
    return np.dtype(name if is_numpys else "float32")


def _holds(dtype: torch.dtype, sums: Tensor) -> bool:
    if dtype.is_floating_point:
        return sums.to(dtype).double().equal(sums.double())
    if dtype == torch.bool:
        return False
    low, high = (int(extreme) for extreme in sums.aminmax())
    return torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max


def _in_scipys_dtype(sums: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """Returns the sums in SciPy's dtype, or in a wider one if SciPy's would wrap or round one."""
    own = getattr(torch, np.result_type(_numpy_dtype(first), _numpy_dtype(second)).name)
    wider = (torch.float32, torch.float64) if own.is_floating_point else (torch.int32, torch.int64)
    exact = (dtype for dtype in (own, *wider) if dtype == wider[-1] or _holds(dtype, sums))
    return sums.to(next(exact))


def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> Any:
    """The true convolution, with the kernel flipped, of two matrices of int8 or of uint8 values.

    The matrices may have any real dtype. Their values are checked, which waits for the GPU.

    Args:
        in1: the image, [height, width]: a NumPy, CuPy or torch array, or nested lists.
        in2: the kernel, likewise.
        mode: `"full"`, `"same"` or `"valid"`.
        boundary: what lies outside `in1`: `"fill"`, `"wrap"` or `"symm"`.
        fillvalue: a whole number, for `"fill"`.

    Returns:
        The exact sums, in the same kind of array as `in1` and on its device. They have SciPy's
        dtype if that holds them all, and otherwise a wider one.

    Example:
        >>> convolve2d(np.array([[1, 2, 3]]), np.array([[1, -1]]))
        array([[ 1,  1,  1, -3]])
    """
    mode = _check.choice("mode", mode, ("full", "same", "valid"))
    boundary = _check.choice("boundary", boundary, _BOUNDARIES)
    fills = boundary in ("fill", "pad")
    fill = _as_fill(fillvalue) if fills else 0
    first, second = _as_matrix("in1", in1), _as_matrix("in2", in2)
    image, kernel = _as_bytes("in1", first), _as_bytes("in2", second).to(first.device)
    if not fills and mode != "valid":
        image, mode = _extended(image, kernel.shape, mode, boundary.startswith("symm")), "valid"
    sums = _sums(image, kernel, mode)
    if fill and mode != "valid":
        inside = _sums(torch.ones_like(image), kernel, mode)
        sums = sums + fill * (kernel.sum() - inside.long())
    return as_kind_of(in1, _in_scipys_dtype(sums, first, second))
