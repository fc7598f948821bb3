"""Checks of arguments that are not tensors, or may not be."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor, nn

from .dlpack import borrow, is_array

ARRAY = "a Tensor or a DLPack array"
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_integer(value: object) -> bool:
    return isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool)


def is_dense(tensor: Tensor) -> bool:
    if tensor.is_nested:
        return False
    # Dynamo traces no sparse tensor, and lets no custom backward ask for a layout.
    return torch.compiler.is_dynamo_compiling() or tensor.layout == torch.strided


class Checks:
    """Each check returns the value in its plain form, or raises an error that names `caller`."""

    def __init__(self, caller: str) -> None:
        self.caller = caller

    def complaint(self, name: str, value: object, expected: str) -> str:
        return f"{self.caller}: {name} is {value!r}, but {expected} is expected"

    def integer(self, name: str, value: Any) -> int:
        """Checks only the type, for an argument whose value the operator checks."""
        if not is_integer(value):
            raise TypeError(self.complaint(name, value, "an integer"))
        if not -(2**63) <= value < 2**63:
            raise ValueError(self.complaint(name, value, "an integer of at most 64 bits"))
        return int(value)

    def count(self, name: str, value: Any, most: int) -> int:
        if not is_integer(value):
            raise TypeError(self.complaint(name, value, "an integer"))
        if not 1 <= value <= most:
            raise ValueError(self.complaint(name, value, f"a value from 1 to {most}"))
        return int(value)

    def number(self, name: str, value: Any) -> float:
        # Reading a tensor on the GPU would make the host wait, so that is left to the caller.
        if isinstance(value, Tensor) and value.dim() == 0 and value.is_cpu:
            value = value.item()
        if not isinstance(value, (int, float, numbers.Real)) or isinstance(value, bool):
            raise TypeError(self.complaint(name, value, "a number"))
        try:
            return float(value)
        except OverflowError:
            raise ValueError(self.complaint(name, value, "a number within float64")) from None

    def fraction(self, name: str, value: Any, kind: str = "a value") -> float:
        if not 0 <= self.number(name, value) <= 1:
            raise ValueError(self.complaint(name, value, f"{kind} from 0 to 1"))
        return float(value)

    def flag(self, name: str, value: bool) -> bool:
        is_many = math.prod(getattr(value, "shape", ())) != 1
        if is_many or value not in (False, True):
            raise TypeError(self.complaint(name, value, "True or False"))
        return bool(value)

    def optional_flag(self, name: str, value: bool | None) -> bool | None:
        return None if value is None else self.flag(name, value)

    def dtype(self, name: str, value: object) -> torch.dtype:
        if not isinstance(value, torch.dtype):
            raise TypeError(self.complaint(name, value, "a torch.dtype"))
        return value

    def choice(self, name: str, value: str, choices: tuple[str, ...]) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise ValueError(self.complaint(name, value, f"one of {choices}"))
        return value.lower()

    def module(self, name: str, value: object) -> None:
        if not isinstance(value, nn.Module):
            raise TypeError(self.complaint(f"{name}'s type", type(value), "an nn.Module"))

    def tensor(self, name: str, value: object, expected: str = "a Tensor") -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(self.complaint(f"{name}'s type", type(value), expected))
        if not is_dense(value):
            layout = "nested" if value.is_nested else value.layout
            raise TypeError(self.complaint(f"{name}'s layout", layout, "a dense tensor"))
        return value

    def optional_tensor(self, name: str, value: object) -> Tensor | None:
        return None if value is None else self.tensor(name, value)

    def array(self, name: str, value: object, expected: str = ARRAY) -> Tensor:
        """Like `tensor`, but it also borrows another library's array, for this call alone."""
        if not isinstance(value, Tensor) and is_array(value):
            return borrow(f"{self.caller}: {name}", value)
        return self.tensor(name, value, expected)

    def optional_array(self, name: str, value: object) -> Tensor | None:
        return None if value is None else self.array(name, value)
