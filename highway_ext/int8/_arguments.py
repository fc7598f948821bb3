"""Brings the convolution's arguments into the forms that its operators take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.arguments import Checks, is_integer
from .._core.dlpack import Array

Pair = int | Sequence[int]
Padding = int | str | Sequence[int]
Value = float | Sequence[float] | np.number | Array

BYTES = (torch.int8, torch.uint8)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
# In the order of Requantization in csrc/int8/ops.h.
VALUES = (
    "input_scale",
    "weight_scale",
    "output_scale",
    "residual_scale",
    "input_zero_point",
    "weight_zero_point",
    "output_zero_point",
    "residual_zero_point",
)
CURVE_VALUES = ("negative_slope", "curve_gain")  # These follow, if either is given.
ALL_VALUES = VALUES + CURVE_VALUES
_SEQUENCES = (tuple, list)
_PADDINGS = "an integer, (height, width), (top, left, bottom, right), 'same' or 'valid'"


def _integers(check: Checks, name: str, value: Any, most: int, expected: str) -> list[int]:
    """Repeats one or two integers until there are `most`."""
    listed = value if isinstance(value, _SEQUENCES) else (value,)
    if len(listed) not in (1, 2, most):
        raise ValueError(check.complaint(name, value, expected))
    for item in listed:
        if not is_integer(item):
            raise TypeError(check.complaint(name, value, expected))
    return [check.integer(name, item) for item in listed] * (most // len(listed))


def pair(check: Checks, name: str, value: Pair) -> list[int]:
    if type(value) is int and 0 <= value < 2**63:
        return [value, value]
    return _integers(check, name, value, 2, "an integer or a pair of them")


def sides(check: Checks, padding: Padding) -> list[int] | None:
    """Returns the padding at the top, left, bottom and right, or None for "same"."""
    if type(padding) is int and 0 <= padding < 2**63:
        return [padding] * 4
    if isinstance(padding, str):
        return None if check.choice("padding", padding, ("same", "valid")) == "same" else [0] * 4
    return _integers(check, "padding", padding, 4, _PADDINGS)


def activation(check: Checks, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(check.complaint("activation", value, "a name such as 'relu', or None"))
    return value if value is None else value.lower()


def finite(check: Checks, name: str, tensor: Tensor) -> Tensor:
    """Returns the tensor in float32 on the CPU, and refuses one with a value that is not finite.

    On the CPU, whatever is computed from it is the same wherever the tensor came from.
    """
    values = tensor.detach().to("cpu", torch.float32)
    if not values.isfinite().all():
        found = values[~values.isfinite()][0].item()
        raise ValueError(check.complaint(f"a value of {name}", found, "a finite one"))
    return values


def value_tensor(check: Checks, name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return check.tensor(name, value)
    expected = "a number, a sequence of numbers, a Tensor or a DLPack array"
    if isinstance(value, (float, int, np.number, *_SEQUENCES)):
        try:
            # By way of NumPy, since torch would round a float to its default dtype.
            return torch.from_numpy(np.array(value))
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(check.complaint(name, value, expected)) from None
    return check.array(name, value, expected)


def values(
    check: Checks,
    input_scale: Value | None = None,
    weight_scale: Value | None = None,
    output_scale: Value | None = None,
    residual_scale: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    output_zero_point: Value | None = None,
    residual_zero_point: Value | None = None,
    negative_slope: Value | None = None,
    curve_gain: Value | None = None,
) -> tuple[list[Tensor | None], list[float], list[bool]]:
    """Returns the operators' arguments `tensors`, `numbers` and `given`, in the order of VALUES.

    Each scale or zero point goes into `tensors` or into `numbers`, according to its type.
    """
    given: tuple[Value | None, ...] = (
        input_scale,
        weight_scale,
        output_scale,
        residual_scale,
        input_zero_point,
        weight_zero_point,
        output_zero_point,
        residual_zero_point,
    )
    if negative_slope is not None or curve_gain is not None:
        given += negative_slope, curve_gain
    tensors: list[Tensor | None] = [None] * len(given)
    plain = [0.0] * len(given)
    for i, value in enumerate(given):
        if value is None:
            continue
        if isinstance(value, (float, int, np.integer, np.floating)) and not isinstance(value, bool):
            plain[i] = float(value)
        else:
            tensors[i] = value_tensor(check, ALL_VALUES[i], value)
    return tensors, plain, [value is not None for value in given]
