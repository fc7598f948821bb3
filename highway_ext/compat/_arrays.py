"""Between tensors, and NumPy's and CuPy's arrays."""

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import Checks


def library_of(array: object) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else np


def as_tensor(check: Checks, name: str, array: Any) -> Tensor:
    if not isinstance(array, Tensor):
        library = library_of(array)
        array = library.asarray(array)
        if array.dtype.kind not in "biuf" or array.itemsize > 8:
            raise TypeError(check.complaint(f"{name}'s dtype", array.dtype, "a real one"))
        # A tensor has no negative or fractional strides, no foreign byte order, and can be written.
        strided = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
        writable = library is not np or (array.flags.writeable and array.flags.aligned)
        if not (strided and writable and array.dtype.isnative):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        array = torch.from_numpy(array) if library is np else torch.from_dlpack(array)
    return array


def as_kind_of(array: object, tensor: Tensor) -> Any:
    """`tensor`, which is on the device of `array`, as the same kind of array."""
    if isinstance(array, Tensor):
        return tensor
    library = library_of(array)
    return tensor.numpy() if library is np else library.from_dlpack(tensor)
