"""Finds few layers to leave in float, so that the model's error stays within a bound."""

from collections.abc import Callable
from typing import NamedTuple

from ._calibrated import Key

_MOST_TRIALS = 7
# Leaving a layer in float costs two crossings, however little work it has. This stands for them,
# as a share of the whole model's work.
_FIXED_COST = 0.001


class Choice(NamedTuple):
    """The calls of one layer, which become 8-bit or stay float together."""

    keys: list[Key]
    variance: float  # the sum of the squares of their effects
    share: float  # of the model's multiply-adds


def search(
    choices: list[Choice], max_error: float, error_with: Callable[[set[Key]], float]
) -> tuple[set[Key], float]:
    """Returns the layers to leave in float, and the error then, which `error_with` has measured.

    The layers are taken in the order of the error that each saves for its work. Their effects
    predict how many are needed, and each trial corrects the prediction.
    """
    order = sorted(choices, key=lambda choice: -choice.variance / (choice.share + _FIXED_COST))
    remaining = [
        sum(choice.variance for choice in order[count:]) for count in range(len(order) + 1)
    ]

    def keys(count: int) -> set[Key]:
        return {key for choice in order[:count] for key in choice.keys}

    too_few, enough, error = -1, len(order), 0.0  # With every layer in float there is no error.
    count = trials = 0
    while enough - too_few > 1 and (trials < _MOST_TRIALS or enough == len(order)):
        trials += 1
        found = error_with(keys(count))
        if found <= max_error:
            enough, error = count, found
        else:
            too_few = count
        allowed = remaining[count] * (max_error / max(found, 1e-30)) ** 2
        count = next(n for n, variance in enumerate(remaining) if variance <= allowed)
        if trials > _MOST_TRIALS // 2 or not too_few < count <= enough:
            count = (count + (too_few + enough) // 2) // 2
        count = min(max(count, too_few + 1), enough - 1)
    return keys(enough), error
