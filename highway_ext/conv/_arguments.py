"""Brings the arguments into the types that the operators take. Their values are checked in C++."""

from collections.abc import Sequence
from typing import Any

import torch

from .._core.arguments import Checks, is_integer

Integers = int | Sequence[int]


def integers(check: Checks, name: str, value: Any) -> Sequence[Any]:
    listed = value if isinstance(value, (tuple, list)) else (value,)
    for item in listed:
        if type(item) is not int or not -(2**63) <= item < 2**63:
            break
    else:
        return listed
    if not all(is_integer(item) or isinstance(item, torch.SymInt) for item in listed):
        raise TypeError(check.complaint(name, value, "an integer or a sequence of them"))
    return [i if isinstance(i, torch.SymInt) else check.integer(name, i) for i in listed]


def shape(check: Checks, name: str, value: Any) -> Sequence[Any]:
    # Comparing the entries of a traced shape would put bounds on them.
    return value if isinstance(value, torch.Size) else integers(check, name, value)


def padding(check: Checks, value: Integers | str) -> Sequence[int] | None:
    """Returns the padding as integers, or None for "same"."""
    if not isinstance(value, str):
        return integers(check, "padding", value)
    return None if check.choice("padding", value, ("same", "valid")) == "same" else (0,)
