"""scikit-image's `exposure.match_histograms`, for NumPy, CuPy and torch arrays."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arguments import Checks, is_integer
from ..matching import _functions
from ._arrays import as_array, as_kind_of, as_tensor

__all__ = ["match_histograms"]

_check = Checks("match_histograms")
# These become float64. `highway_ext.match_histograms` takes the other real dtypes as they are.
_WIDENED = (torch.bool, torch.uint32, torch.int64, torch.uint64)


def _as_tensor(name: str, array: Any) -> Tensor:
    tensor = as_tensor(_check, name, array)
    return tensor.double() if tensor.dtype in _WIDENED else tensor


def _unmasked(array: Any, device: torch.device) -> Tensor | None:
    if not np.ma.is_masked(array):
        return None
    return torch.from_numpy(~array.mask[..., None]).to(device)


def match_histograms(image: Any, reference: Any, *, channel_axis: int | None = None) -> Any:
    """Gives `image` the histogram of `reference`, channel by channel if they have a `channel_axis`.

    What a `numpy.ma` array masks takes no part, and the result has the image's mask.

    Args:
        image: a tensor, a CuPy array, or anything that NumPy can read.
        reference: the same, with as many dimensions and channels. Its other sizes are free.
        channel_axis: the axis of the channels, or None to match all values together.

    Returns:
        The same kind of array as `image`, on its device, with scikit-image's dtype. A float image
        gives its own dtype, or float32 if that is wider. An integer image gives float64, or with
        `channel_axis` its own dtype, truncated.

    Example:
        >>> match_histograms(np.array([0, 0, 0, 1]), np.array([10, 20, 30, 40]))
        array([30., 30., 30., 40.])
    """
    given, image = image, as_array(_check, "image", image)
    x = _as_tensor("image", image)
    target = _as_tensor("reference", reference).to(x.device)
    if x.dim() != target.dim():
        expected = f"the image's {x.dim()}"
        raise ValueError(_check.complaint("reference's rank", target.dim(), expected))
    dim = None
    if channel_axis is not None:
        if not is_integer(channel_axis) or not -x.dim() <= channel_axis < x.dim():
            expected = f"an axis from {-x.dim()} to {x.dim() - 1}"
            raise ValueError(_check.complaint("channel_axis", channel_axis, expected))
        if x.shape[channel_axis] != target.shape[channel_axis]:
            found, expected = target.shape[channel_axis], f"the image's {x.shape[channel_axis]}"
            raise ValueError(_check.complaint("reference's number of channels", found, expected))
        # A last dimension of one gives even a 1-D image somewhere to hold its samples.
        dim = [d for d in range(x.dim() + 1) if d != channel_axis % x.dim()]

    pair = x[..., None], target[..., None]
    mask, reference_mask = _unmasked(given, x.device), _unmasked(reference, x.device)
    if channel_axis is not None and _functions.can_truncate(*pair, dim):
        matched = _functions.match_truncating(*pair, dim, mask, reference_mask)[..., 0]
    else:
        matched = torch.empty_like(x, dtype=x.dtype if x.dtype == torch.float32 else torch.float64)
        _functions.match_histograms(
            *pair, dim=dim, mask=mask, reference_mask=reference_mask, out=matched[..., None]
        )

    result = as_kind_of(image, matched)

    def cast(array: Any, dtype: Any) -> Any:
        return array.to(dtype) if isinstance(array, Tensor) else array.astype(dtype, copy=False)

    if channel_axis is not None:
        result = cast(result, image.dtype)
    if x.is_floating_point() and x.itemsize == 2:
        result = cast(result, torch.float32 if isinstance(image, Tensor) else np.float32)
    if isinstance(given, np.ma.MaskedArray):
        return np.ma.array(result, mask=given.mask.copy(), fill_value=given.fill_value)
    return as_kind_of(given, result) if isinstance(result, Tensor) else result
