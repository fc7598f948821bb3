"""Checks of the modules' own arguments. What reaches an operator is checked there, in C++."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.arguments import FLOAT_DTYPES, Checks, is_integer
from .._core.operators import require_one_device

Lengths = Tensor | Sequence[int] | int

DIRECTIONS = ("forward", "backward", "alternating", "bidirectional")
_MAX_SIZE = 2**24  # kMaxSize in csrc/rnn/checks.h

check = Checks("HighwayLSTM")


def size(name: str, value: int, check: Checks = check) -> int:
    return check.count(name, value, _MAX_SIZE)


def probability(name: str, value: float, check: Checks = check) -> float:
    return check.fraction(name, value, "a probability")


def dtype(value: torch.dtype | None) -> None:
    if value is not None and value not in FLOAT_DTYPES:
        raise TypeError(check.complaint("dtype", value, f"one of {FLOAT_DTYPES}"))


def input(value: object, lengths: object, check: Checks = check) -> None:
    if isinstance(value, PackedSequence):
        if lengths is not None:
            raise ValueError(
                f"{check.caller}: lengths is given, but a PackedSequence carries its own lengths"
            )
        return
    tensor = check.tensor("input", value, "a Tensor or a PackedSequence")
    if tensor.dim() not in (2, 3):
        raise ValueError(
            check.complaint("input's shape", list(tensor.shape), "a 2-D or 3-D tensor")
        )


def pair(name: str, value: object, check: Checks = check) -> tuple[Tensor, Tensor]:
    expected = "a pair of tensors (h_0, c_0)"
    if not isinstance(value, (tuple, list)):
        raise TypeError(check.complaint(f"{name}'s type", type(value), expected))
    if len(value) != 2 or not (isinstance(value[0], Tensor) and isinstance(value[1], Tensor)):
        raise TypeError(check.complaint(name, [type(part).__name__ for part in value], expected))
    return value[0], value[1]


def state(hx: object, shape: tuple[int, ...], check: Checks = check) -> None:
    if hx is None:
        return
    for name, part in zip(("h_0", "c_0"), pair("hx", hx, check), strict=True):
        has_shape(name, part, shape, check)


def has_shape(name: str, tensor: Tensor, shape: Sequence[int], check: Checks) -> None:
    if tensor.shape != shape:
        found = f"{name} has shape {list(tensor.shape)}"
        raise ValueError(f"{check.caller}: {found}, but {list(shape)} is expected")


def like_weight(
    input: Tensor, state: dict[str, Tensor], weight_ih: Tensor, is_cast: bool, check: Checks
) -> None:
    """Checks what our operator would, for a call that may not reach it."""
    if input.shape[-1] != weight_ih.shape[1]:
        found = f"input has {input.shape[-1]} features"
        raise ValueError(f"{check.caller}: {found}, but input_size is {weight_ih.shape[1]}")
    if not input.is_floating_point():
        raise TypeError(check.complaint("input's dtype", input.dtype, "a floating-point one"))
    for name, tensor in {"weight_ih": weight_ih, **state}.items():
        require_one_device(check.caller, "the input", input, **{name: tensor})
        if tensor.dtype != input.dtype and not is_cast:
            raise TypeError(check.complaint(f"{name}'s dtype", tensor.dtype, str(input.dtype)))


def resets(value: object, input: Tensor, check: Checks) -> Tensor:
    flags = check.tensor("resets", value, "a bool Tensor")
    if flags.dtype != torch.bool:
        raise TypeError(check.complaint("resets's dtype", flags.dtype, "torch.bool"))
    if flags.shape != input.shape[:-1]:
        expected = f"{list(input.shape[:-1])}, the input's shape without its features,"
        raise ValueError(check.complaint("resets's shape", list(flags.shape), expected))
    if not flags.is_cpu:
        require_one_device(check.caller, "the input", input, resets=flags)
    return flags


def same_packing(resets: PackedSequence, input: PackedSequence, check: Checks) -> None:
    for name in "batch_sizes", "sorted_indices":
        own, inputs = getattr(resets, name), getattr(input, name)
        if own is not inputs:
            own, inputs = (None if each is None else each.tolist() for each in (own, inputs))
            if own != inputs:
                raise ValueError(check.complaint(f"resets.{name}", own, f"the input's, {inputs},"))


def lengths(value: Any, name: str = "lengths", check: Checks = check) -> Tensor:
    """Returns the lengths as a tensor: a list, an array or a number becomes one on the host."""
    if isinstance(value, Tensor):
        return value
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (int, float)):
        value = [value]
    if not isinstance(value, (list, tuple, range)):
        raise TypeError(check.complaint(name, value, "a list or a tensor of whole numbers"))
    if not all(type(length) is int and -(2**63) < length < 2**63 for length in value):
        value = [_whole(f"{name}[{row}]", length, check) for row, length in enumerate(value)]
    return torch.tensor(value, dtype=torch.int64, device="cpu")


def _whole(name: str, length: Any, check: Checks) -> int:
    number = length.tolist() if hasattr(length, "tolist") else length
    if not (is_integer(number) or isinstance(number, float)):
        raise TypeError(check.complaint(name, length, "a whole number"))
    if number % 1:
        raise ValueError(check.complaint(name, length, "a whole number"))
    if abs(number) >= 2**63:
        raise ValueError(check.complaint(name, length, "at most the number of steps"))
    return int(number)
