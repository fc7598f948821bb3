"""Augmented assignments, as functions that a graph can call.

Given `operator.iadd`, fx writes `a += b`. If `a` is a number, later readers see that too.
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
