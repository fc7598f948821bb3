"""Augmented assignments, as functions that a graph can call.

Given `operator.iadd`, fx writes `a += b`. If `a` is a number, later readers see that too.
"""

from typing import Any


def add(a: Any, b: Any) -> Any:
    a += b
    return a


def sub(a: Any, b: Any) -> Any:
    a -= b
    return a


def mul(a: Any, b: Any) -> Any:
    a *= b
    return a


def div(a: Any, b: Any) -> Any:
    a /= b
    return a
