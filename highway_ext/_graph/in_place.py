"""Augmented assignments, as functions that a graph can call.

fx would write `operator.iadd` as `a += b` in its generated code. That rebinds `a` for every later
reader, which is wrong when `a` is a number.
"""

from typing import Any

from .._core.stored import stored_as


@stored_as("add")
def add(a: Any, b: Any) -> Any:
    a += b
    return a


@stored_as("sub")
def sub(a: Any, b: Any) -> Any:
    a -= b
    return a


@stored_as("mul")
def mul(a: Any, b: Any) -> Any:
    a *= b
    return a


@stored_as("div")
def div(a: Any, b: Any) -> Any:
    a /= b
    return a
