"""Sample sizes, and rates with their intervals."""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ..._core.arguments import Checks, is_integer
from ..._core.stored import Versioned

_MOST_DEGREES = 200  # of freedom. Beyond these, an expansion gives Student's quantile.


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
    """A share of some trials, with an interval around it.

    With `per="dataset"`, it counts each trial once for each input.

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


def wilson(count: float, total: int, confidence: float) -> Rate:
    if total == 0:
        return Rate(0, 0, 0.0, 1.0)
    z = _quantile(confidence)
    centre = (count + z * z / 2) / (total + z * z)
    reach = z * math.sqrt(count * (total - count) / total + z * z / 4) / (total + z * z)
    low, high = centre - reach if count else 0.0, centre + reach if count < total else 1.0
    return Rate(round(count), total, low, high)


def share_over_trials(
    count: int, squares: float, trials: int, images: int, confidence: float
) -> Rate:
    """`squares` is the sum of the squares of each trial's own count, out of `images`.

    A trial's images fail together, so the sample is the trials' shares. As in Agresti and Coull's
    interval, a few made-up shares of 0 and 1 stand for rare trials that have not been drawn.
    """
    z = _quantile(confidence)
    size = trials + z * z
    centre = (count / images + z * z / 2) / size
    reach = z * math.sqrt(max((squares / images**2 + z * z / 2) / size - centre**2, 0) / size)
    value = count / (trials * images)
    low, high = max(min(centre - reach, value), 0.0), min(max(centre + reach, value), 1.0)
    return Rate(count, trials * images, low, high)


@dataclass(frozen=True)
class Mean(Versioned):
    """The mean of a campaign's `metric` over some trials, with Student's interval around it.

    Attributes:
        value: the mean, or NaN if no trial gave a number.
        low: the interval's lower end. It is None where a `Rate`'s is, or for a single trial.
        high: its upper end.
        missing: how many times a trial on an image gave no number, since the model crashed or the
            metric was not finite. The mean leaves those out.

    Example:
        >>> print(Mean(value=0.61, low=0.58, high=0.64, missing=2))
        0.61 (0.58 to 0.64), leaving out 2 with no number
    """

    value: float
    low: float | None
    high: float | None
    missing: int

    def __str__(self) -> str:
        interval = "" if self.low is None else f" ({self.low:.4g} to {self.high:.4g})"
        missing = f", leaving out {self.missing:,} with no number" if self.missing else ""
        return f"{self.value:.4g}{interval}{missing}"


def _students_coverage(angle: float, degrees: int) -> float:
    """The probability that |t| is below `sqrt(degrees) * tan(angle)`, by the finite series."""
    is_odd, cosine = degrees % 2, math.cos(angle)
    powers = np.arange(2 + is_odd, degrees - 1, 2)
    series = 1 + np.cumprod((powers - 1) / powers * cosine**2).sum()
    if not is_odd:
        return math.sin(angle) * series
    return (angle + math.sin(angle) * cosine * series * (degrees > 1)) * 2 / math.pi


@functools.lru_cache(1024)
def _students_quantile(confidence: float, degrees: int) -> float:
    if degrees > _MOST_DEGREES:
        z = _quantile(confidence)
        return z + (z**3 + z) / (4 * degrees) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        middle = (low + high) / 2
        is_short = _students_coverage(middle, degrees) < confidence
        low, high = (middle, high) if is_short else (low, middle)
    return math.sqrt(degrees) * math.tan(high)


def mean_of(
    total: float, squares: float, trials: int, missing: int, confidence: float | None
) -> Mean:
    """`total` and `squares` are sums over the trials that have a number."""
    value = total / trials if trials else math.nan
    if confidence is None or trials < 2:
        return Mean(value, None, None, missing)
    variance = max(squares - total * value, 0) / (trials - 1) if squares < math.inf else math.inf
    reach = _students_quantile(confidence, trials - 1) * math.sqrt(variance / trials)
    return Mean(value, value - reach, value + reach, missing)
