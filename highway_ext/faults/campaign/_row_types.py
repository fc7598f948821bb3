"""What is stored for a trial: on one image its flags, and on the whole data set its counts."""

from typing import Any

import numpy as np

OUTCOMES = "non_finite", "masked", "critical", "tolerable", "crashed"
HARMFUL = "crashed", "non_finite", "critical"
WORST_FIRST = *HARMFUL, "tolerable", "masked"
# A row's flags. Unless it has crashed, the lowest two bits are a place in OUTCOMES.
OUTCOME, DETECTED, CORRECT, CLEAN_CORRECT, CRASHED = 3, 4, 8, 16, 32
# Each is a number of images. Those that are covered are both harmful and detected.
COUNTS = *OUTCOMES, "correct", "clean_correct", "detected", "covered"
METRICS = "metric", "clean_metric"  # Each is a mean of finite values, or NaN if there was none.


def row_type(per: str, has_metric: bool) -> np.dtype:
    metrics = METRICS if has_metric else ()
    fields = [("flags", "u1"), ("top", "<i4"), ("clean_top", "<i4")]
    if per == "dataset":
        fields = [(name, "<u4") for name in (*COUNTS, *(f"{name}_count" for name in metrics))]
    return np.dtype(fields + [(name, "<f8") for name in metrics])


def _outcomes_of(flags: Any) -> np.ndarray:
    return np.where(flags & CRASHED, OUTCOMES.index("crashed"), flags & OUTCOME)


def counts_of(rows: np.ndarray) -> dict[str, np.ndarray]:
    """Returns COUNTS for rows of either type, with "harmful" and each metric's count."""
    names = rows.dtype.names or ()
    if "flags" not in names:
        sums = {name: rows[name].astype(np.int64) for name in names if name not in METRICS}
        return sums | {"harmful": np.sum([sums[name] for name in HARMFUL], axis=0)}
    flags, outcomes = rows["flags"], _outcomes_of(rows["flags"])
    found = {name: outcomes == number for number, name in enumerate(OUTCOMES)}
    for name, flag in (
        ("correct", CORRECT),
        ("clean_correct", CLEAN_CORRECT),
        ("detected", DETECTED),
    ):
        found[name] = flags & flag > 0
    found["harmful"] = np.any([found[name] for name in HARMFUL], axis=0)
    found["covered"] = found["harmful"] & found["detected"]
    return found | {f"{name}_count": ~np.isnan(rows[name]) for name in METRICS if name in names}


def outcomes_of(rows: np.ndarray) -> np.ndarray:
    """Returns the worst outcome that each row has on any image, as an index into OUTCOMES."""
    if "flags" in (rows.dtype.names or ()):
        return _outcomes_of(rows["flags"])
    return np.select(
        [rows[name] > 0 for name in WORST_FIRST], list(map(OUTCOMES.index, WORST_FIRST))
    )


class Tally:
    """Adds up some trials' rows, image by image, into a row for each on the whole data set."""

    def __init__(self, trials: int, has_metric: bool) -> None:
        self._rows = np.zeros(trials, row_type("dataset", has_metric))
        self._metrics = METRICS if has_metric else ()

    def add(self, rows: np.ndarray) -> None:
        """`rows` has each trial's images in turn."""
        rows = rows.reshape(len(self._rows), -1)
        for name, counts in counts_of(rows).items():
            if name != "harmful":
                self._rows[name] += counts.sum(1, dtype=np.uint32)
        for name in self._metrics:  # One at a time, so that the pieces do not change the rounding.
            values = np.column_stack([self._rows[name], np.nan_to_num(rows[name])])
            self._rows[name] = values.cumsum(1)[:, -1]

    def rows(self) -> np.ndarray:
        rows = self._rows.copy()
        with np.errstate(invalid="ignore"):
            for name in self._metrics:
                rows[name] /= rows[f"{name}_count"]
        return rows
