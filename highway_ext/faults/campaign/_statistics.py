"""Sample sizes, and rates with their intervals."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from ..._core.arguments import Checks, is_integer
from ..._core.stored import Versioned


def open_fraction(check: Checks, name: str, value: Any) -> float:
    if not 0 < check.number(name, value) < 1:
        raise ValueError(check.complaint(name, value, "a value above 0 and below 1"))
    return float(value)


def _quantile(confidence: float) -> float:
    return -NormalDist().inv_cdf((1 - confidence) / 2)


def sample_size(
    margin: float = 0.01, confidence: float = 0.95, population: int | None = None
) -> int:
    """Gives the number of trials that measure any rate to within a margin.

    The formula is that of Leveugle et al., 2009.

    Args:
        margin: how far the measured rate may lie from the true one.
        confidence: the probability that it lies within the margin.
        population: the number of possible faults, or None for very many.

    Returns:
        The number of trials, which is at most `population`.

    Example:
        >>> sample_size(0.01, 0.95), sample_size(0.01, 0.95, population=10_000)
        (9604, 4900)
    """
    check = Checks("sample_size")
    margin = open_fraction(check, "margin", margin)
    ratio = _quantile(open_fraction(check, "confidence", confidence)) / (2 * margin)
    if ratio > 2**31:
        raise ValueError(check.complaint("margin", margin, "one that needs at most 2^62 trials"))
    unlimited = max(ratio**2, 1)
    if population is None:
        return math.ceil(unlimited)
    if not is_integer(population) or population < 1:
        raise ValueError(check.complaint("population", population, "a positive integer or None"))
    return min(int(population), math.ceil(population / (1 + (population - 1) / unlimited)))


@dataclass(frozen=True)
class Rate(Versioned):
    """A share of some trials, with Wilson's interval around it.

    `low` and `high` are None unless the results hold all of the site's trials. A shard or an
    unfinished file has met only some of the images, and cannot speak for the others.

    Attributes:
        count: the trials that had the outcome.
        total: all of the trials.
        low: the interval's lower end.
        high: its upper end.

    Example:
        >>> print(Rate(count=5, total=20, low=0.11, high=0.47))
        25.00% (11.00% to 47.00%)
    """

    count: int
    total: int
    low: float | None
    high: float | None

    @property
    def value(self) -> float:
        """The share, `count / total`, or NaN if there were no trials."""
        return self.count / self.total if self.total else math.nan

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.2%} to {self.high:.2%})"
        return f"{self.value:.2%}{interval}" if self.total else "none"


def wilson(count: int, total: int, confidence: float) -> Rate:
    if total == 0:
        return Rate(0, 0, 0.0, 1.0)
    z = _quantile(confidence)
    centre = (count + z * z / 2) / (total + z * z)
    reach = z * math.sqrt(count * (total - count) / total + z * z / 4) / (total + z * z)
    low, high = centre - reach if count else 0.0, centre + reach if count < total else 1.0
    return Rate(count, total, low, high)
