"""The form of an int8 layer's buffers, and of what it stores."""

from typing import Any

import torch
from torch import Tensor

from .._core.arguments import Checks
from .._core.stored import require_version
from ._arguments import BYTES, CURVE_VALUES, VALUES

FORMAT_VERSION = 1

State = dict[str, Any]

# A zero point has either 8-bit type, and the rest are float32.
DTYPES = {"weight": torch.int8, "bias": torch.int32, "format": torch.int64}


def check_forms(
    check: Checks, state: State, weight_shape: list[int], format_size: int, prefix: str
) -> None:
    shapes: dict[str, list[int]] = {name: [] for name in VALUES}
    shapes |= dict.fromkeys(("bias", "float_bias", "weight_scale", *CURVE_VALUES), weight_shape[:1])
    shapes |= {"weight": weight_shape, "format": [format_size]}
    for name, shape in shapes.items():
        if (tensor := state.get(name)) is None:
            continue
        dtypes = BYTES if name.endswith("zero_point") else (DTYPES.get(name, torch.float32),)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            raise TypeError(check.complaint(f"{prefix}{name}'s dtype", tensor.dtype, expected))
        if (found := list(tensor.shape)) != shape:
            raise ValueError(check.complaint(f"{prefix}{name}'s shape", found, str(shape)))


def check_version(caller: str, format: Tensor) -> None:
    version = format.flatten()[:1].tolist()
    if version == [0]:  # as `to_empty` leaves it
        raise ValueError(f"{caller} has no weights yet: load a state dict first")
    require_version(caller, version[0] if version else None, FORMAT_VERSION)
