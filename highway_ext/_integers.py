"""The check of an integer that goes to an operator, which checks its value."""

from typing import Any

from ._arguments import Checks, is_integer


def integer(check: Checks, name: str, value: Any) -> int:
    if not is_integer(value):
        raise TypeError(check.complaint(name, value, "an integer"))
    if not -(2**63) <= value < 2**63:
        raise ValueError(check.complaint(name, value, "an integer of at most 64 bits"))
    return int(value)
