"""Puts the tables of several references together: as their sum, or side by side."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _levels, _operators
from ._operators import BINNED, LEVELS, SORTED

MOST_SAMPLES = 2**32 - 1


class Table(NamedTuple):
    """A prepared reference's values, in a Form of csrc/histogram/args.h."""

    entries: Tensor
    summary: Tensor
    form: int
    dtype: torch.dtype  # of the samples

    def copy(self) -> "Table":
        return Table(self.entries.clone(), self.summary.clone(), self.form, self.dtype)

    def as_levels(self) -> "Table":
        if self.form != SORTED:
            return self
        entries, summary = _levels.from_sorted(self.entries, self.summary, self.dtype)
        return Table(entries, summary, LEVELS, self.dtype)


def require_same(caller: str, what: str, names: Sequence[str], values: Sequence[object]) -> None:
    for name, value in zip(names, values, strict=True):
        if value != values[0]:
            raise ValueError(
                f"{caller}: {name} has {what} {value}, but {names[0]} has {values[0]}, "
                "and the same is expected"
            )


def require_alike(caller: str, names: Sequence[str], tables: Sequence[Table]) -> None:
    """Refuses tables that differ in anything but their samples, or the ends of their bins."""
    require_same(caller, "rows", names, [list(table.entries.shape[:-1]) for table in tables])
    require_same(caller, "samples of dtype", names, [table.dtype for table in tables])
    require_same(caller, "device", names, [table.entries.device for table in tables])
    bins = [table.entries.shape[-1] - 1 if table.form == BINNED else None for table in tables]
    require_same(caller, "bins", names, bins)


OPERANDS = "the left operand", "the right operand"


def require_same_edges(caller: str, left: Tensor, right: Tensor) -> None:
    """Both are [*rows, 2], of low and high."""
    if not left.is_meta and (differs := (left != right).any(-1)).any():
        row = differs.nonzero()[0].tolist()
        ranges = [tuple(ends[tuple(row)].tolist()) for ends in (left, right)]
        place = f" in row {row}" if row else ""
        raise ValueError(
            f"{caller}: the bin edges differ: the left operand's span {ranges[0]}{place}, and the "
            f"right operand's {ranges[1]}. Count both with histogram, and the same range=."
        )


def add(caller: str, left: Table, right: Table) -> Table:
    require_alike(caller, OPERANDS, [left, right])
    if left.form == BINNED:
        require_same_edges(caller, left.summary, right.summary)
        return left._replace(entries=left.entries + right.entries)

    length = left.entries.shape[-1] + right.entries.shape[-1]
    is_long = _levels.suit(left.dtype, length)
    if not (is_long or LEVELS in (left.form, right.form)):
        _require_room(caller, length)
        samples = torch.cat([left.entries, right.entries], -1)  # Their NaNs take no part.
        entries, summary = _operators.prepare(samples, None, [-1], SORTED, None, None)
        return left._replace(entries=entries, summary=summary)

    left, right = left.as_levels(), right.as_levels()
    running = left.entries + right.entries
    if not running.is_meta and running.numel():
        _require_room(caller, int(running[..., -1].max()))
    return left._replace(entries=running)


def _require_room(caller: str, samples: int) -> None:
    if samples > MOST_SAMPLES:
        raise ValueError(
            f"{caller}: the sum has a row of {samples} samples, but at most {MOST_SAMPLES} are "
            "supported. Histograms can count more."
        )


def stack(caller: str, names: Sequence[str], tables: Sequence[Table]) -> Table:
    """Returns one table, whose rows have a new first dimension."""
    require_alike(caller, names, tables)
    if any(table.form == LEVELS for table in tables):
        tables = [table.as_levels() for table in tables]
    longest = max(table.entries.shape[-1] for table in tables)
    padded = [
        torch.nn.functional.pad(entries, (0, longest - entries.shape[-1]), value=torch.nan)
        for entries, *_ in tables
    ]
    summary = torch.stack([table.summary for table in tables])
    return tables[0]._replace(entries=torch.stack(padded), summary=summary)
