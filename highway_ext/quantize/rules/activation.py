"""ReLU and ReLU6."""

from typing import Any, ClassVar

from ._rule import Operation, Rule, require
from .add import Requantize


def _clamp(input: Any, min: Any = None, max: Any = None) -> Operation:
    plain = isinstance(min, (int, float)) and isinstance(max, (int, float, type(None)))
    require(plain and min == 0 and max in (None, 6), "its bounds are not those of ReLU or ReLU6")
    return Operation([input], activation="relu" if max is None else "relu6")


def _hardtanh(input: Any, min_val: Any = -1, max_val: Any = 1, inplace: bool = False) -> Operation:
    return _clamp(input, min_val, max_val)


class ActivationRule(Rule):
    kind = "activation"
    readers: ClassVar = {
        "relu": lambda input, inplace=False: _clamp(input, 0),
        "relu6": lambda input, inplace=False: _clamp(input, 0, 6),
        "hardtanh": _hardtanh,
        "clamp clip clamp_min": _clamp,
    }
    layer = Requantize
    keeps_gains = True
