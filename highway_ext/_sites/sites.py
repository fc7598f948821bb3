"""Where a fault strikes and what it does, numbered as in csrc/include/highway_ext/fault.h."""

from enum import IntEnum


class Site(IntEnum):
    WEIGHT = 0
    BIAS = 1
    INPUT = 2
    OUTPUT = 3
    ACCUMULATOR = 4
    INPUT_OPERAND = 5
    WEIGHT_OPERAND = 6


# The sites inside a chain, which is the sequence of multiply-adds behind one output.
IN_CHAIN = (Site.ACCUMULATOR, Site.INPUT_OPERAND, Site.WEIGHT_OPERAND)


class Kind(IntEnum):
    FLIP = 0
    STUCK_AT_0 = 1
    STUCK_AT_1 = 2
    VALUE = 3
    RANDOM = 4  # The operators never see it: it becomes stuck bits.
