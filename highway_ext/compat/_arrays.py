"""Takes whatever NumPy would, and returns the kind of array that was given."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arguments import Checks
from .._core.dlpack import is_array, is_on_gpu
from .._core.dlpack_streams import cupy_of


def as_array(check: Checks, name: str, value: Any) -> Any:
    """Returns `value` as a tensor, a NumPy array or a CuPy array, whichever is nearest."""
    if isinstance(value, Tensor):
        return value
    if not cupy_of(value):
        if is_array(value) and (not hasattr(value, "__array__") or is_on_gpu(value)):
            return check.array(name, value)
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{check.caller}: {name} is not an array: {error}") from None
    if value.dtype.kind not in "biuf" or value.itemsize > 8:
        raise TypeError(check.complaint(f"{name}'s dtype", value.dtype, "a real one"))
    return value


def as_tensor(check: Checks, name: str, value: Any) -> Tensor:
    return check.array(name, as_array(check, name, value))


def as_kind_of(given: object, tensor: Tensor) -> Any:
    """Returns `tensor` as the kind of array that was `given`.

    That is a CuPy array for one of CuPy's, a tensor for a tensor or for an array that only DLPack
    can read, and a NumPy array for anything else.
    """
    if cupy := cupy_of(given):
        return cupy.from_dlpack(tensor)
    if isinstance(given, Tensor) or (is_array(given) and not hasattr(given, "__array__")):
        return tensor
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()
