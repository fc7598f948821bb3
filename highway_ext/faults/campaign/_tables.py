"""Columns as CSV and as a pandas frame."""

import csv
import importlib
import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from .._files import whole
from ._rates import Rates
from ._scope import Scope
from ._statistics import Mean, Rate

Columns = dict[str, np.ndarray]

# An apostrophe is escaped too, so that dropping the first one always gives the name back.
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r\n]")


def optional(caller: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{caller} needs {package}: pip install {package}") from error


def rate_columns(
    by: list[str],
    groups: dict[tuple[Any, ...], Rates],
    texts: dict[str, list[str]],
    scope: Scope | None,
) -> Columns:
    found: dict[str, list[Any]] = {name: [] for name in (*by, "trials")}
    for key, rates in groups.items():
        for name, part in zip(by, key, strict=True):
            found[name].append(texts[name].index(part) if name in texts else part)
        found["trials"].append(rates.trials)
        for name, rate in vars(rates).items():
            if isinstance(rate, (Rate, Mean)):
                for suffix, value in ("", rate.value), ("_low", rate.low), ("_high", rate.high):
                    found.setdefault(name + suffix, []).append(math.nan if value is None else value)
            if isinstance(rate, Mean):
                found.setdefault(f"{name}_missing", []).append(rate.missing)
    if scope is not None:
        found["parameter_share"] = [scope.share] * len(groups)
        found["left_out"] = [0] * len(groups)
    return {name: np.array(values, None if values else np.int64) for name, values in found.items()}


def write_csv(path: str, pieces: Iterable[Columns], texts: dict[str, list[str]]) -> None:
    escaped = {
        column: np.array([f"'{text}" if _FORMULA.match(text) else text for text in own], object)
        for column, own in texts.items()
    }

    def cells_of(name: str, values: np.ndarray) -> np.ndarray:
        if name.endswith(("_low", "_high", "metric")):
            return np.ma.masked_invalid(values)
        return escaped[name][values] if name in escaped else values

    with whole(path) as scratch, open(scratch, "w", encoding="utf-8", newline="") as file:
        # Quotes keep a name in one cell where a spreadsheet splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        for number, piece in enumerate(pieces):
            if number == 0:
                writer.writerow(piece)
            cells = [cells_of(name, values).tolist() for name, values in piece.items()]
            writer.writerows(zip(*cells, strict=True))


def frame(pieces: Iterable[Columns], texts: dict[str, list[str]]) -> Any:
    pandas = optional("Results.to_pandas", "pandas")

    def column(name: str, values: np.ndarray) -> Any:
        if name in texts:
            return pandas.Categorical.from_codes(values, texts[name])
        if isinstance(values, np.ma.MaskedArray):
            return pandas.arrays.IntegerArray(values.data, np.ma.getmaskarray(values))
        return values

    frames = [pandas.DataFrame({k: column(k, v) for k, v in piece.items()}) for piece in pieces]
    return pandas.concat(frames, ignore_index=True)
