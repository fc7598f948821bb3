"""Checks of the module's own arguments. What reaches an operator is checked there, in C++."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._arguments import Checks, is_integer

DIRECTIONS = ("forward", "backward", "alternating", "bidirectional")
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_MAX_SIZE = 2**24  # kMaxSize in csrc/lstm/checks.cpp


check = Checks("HighwayLSTM")


def size(name: str, value: int) -> int:
    return check.count(name, value, _MAX_SIZE)


def probability(name: str, value: float) -> float:
    return check.fraction(name, value, "a probability")


def dtype(value: torch.dtype | None) -> None:
    if value is not None and value not in _DTYPES:
        raise TypeError(check.complaint("dtype", value, f"one of {_DTYPES}"))


def input(value: object, lengths: object) -> None:
    if isinstance(value, PackedSequence):
        if lengths is not None:
            raise ValueError(
                "HighwayLSTM: lengths is given, but a PackedSequence carries its own lengths"
            )
        return
    tensor = check.tensor("input", value, "a Tensor or a PackedSequence")
    if tensor.dim() not in (2, 3):
        raise ValueError(
            check.complaint("input's shape", list(tensor.shape), "a 2-D or 3-D tensor")
        )


def state(hx: object, shape: tuple[int, ...]) -> None:
    if hx is None:
        return
    if not isinstance(hx, (tuple, list)):
        raise TypeError(check.complaint("hx's type", type(hx), "a pair of tensors (h_0, c_0)"))
    if len(hx) != 2 or not all(isinstance(part, Tensor) for part in hx):
        held = [type(part).__name__ for part in hx]
        raise TypeError(check.complaint("hx", held, "a pair of tensors (h_0, c_0)"))
    for name, part in zip(("h_0", "c_0"), hx, strict=True):
        if part.shape != shape:
            raise ValueError(
                f"HighwayLSTM: {name} has shape {list(part.shape)}, but {list(shape)} is expected"
            )


def lengths(value: Any) -> Tensor:
    """Returns the lengths as a tensor: a list, an array or a number becomes one on the host."""
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if is_integer(value):
        value = [value]
    if not isinstance(value, (list, tuple, range)):
        raise TypeError(check.complaint("lengths", value, "a list or a tensor of integers"))
    for row, length in enumerate(value):
        if not (is_integer(length) or (isinstance(length, Tensor) and is_integer(length.tolist()))):
            raise TypeError(check.complaint(f"lengths[{row}]", length, "an integer"))
        if not isinstance(length, Tensor) and abs(int(length)) >= 2**63:
            raise ValueError(
                check.complaint(f"lengths[{row}]", length, "at most the number of steps")
            )
    return torch.tensor(value, dtype=torch.int64, device="cpu")
