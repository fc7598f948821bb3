"""Results."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._core import migrations
from ..._core.arguments import Checks, is_integer
from .._files import PathLike, path_of
from . import _tables
from ._plan import WHOLE, Shard
from ._plot import figure_of, known_rates, save
from ._rates import Piece, Rates, rates_by
from ._records import MAGIC
from ._row_types import METRICS, OUTCOMES
from ._rows import Row, categories, columns, rows_of
from ._statistics import open_fraction
from ._store import Store

_check = Checks("Results")
_FAULTS_AT_ONCE = 1 << 12

Grouping = str | Sequence[str]


class Results:
    """The trials in a results file, as it was when opened. It needs neither model nor inputs.

    It is a sequence of `Row`s. They stay on disk, and are read a piece at a time. It cannot be
    pickled: open its file again instead.

    Args:
        path: a file that `Campaign.run` or `merge` wrote.

    Example:
        >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
        >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
        >>> _ = campaign.run("weights.faults")
        >>> results = Results("weights.faults")
        >>> len(results), results[0].site
        (20, 'weight')
    """

    def __init__(self, path: PathLike) -> None:
        self._store = Store.reading("Results", path_of(_check, path))

    @classmethod
    def _of(cls, store: Store) -> "Results":
        results = cls.__new__(cls)
        results._store = store
        return results

    @property
    def path(self) -> str | None:
        """The file's path, or None for a temporary file."""
        return self._store.path

    @property
    def shard(self) -> Shard:
        """`(i, n)` for the i-th of n shards. A whole campaign is `(0, 1)`."""
        return self._store.header.shard

    @property
    def complete(self) -> bool:
        """Whether every trial of this shard has been run."""
        return len(self) == self._store.header.total

    @property
    def bit_error_rate(self) -> float | None:
        """The campaign's, or None if it had none."""
        return self._store.header.plan.bit_error_rate

    @property
    def parameter_share(self) -> float | None:
        """The share of the model's parameters that is in the layers that took faults.

        It is None if the file does not say.
        """
        scope = self._store.header.scope
        return None if scope is None else scope.share

    @property
    def left_out(self) -> dict[str, int] | None:
        """The names of the parameters that took no faults, with the number of values in each.

        It is None if the file does not say.
        """
        scope = self._store.header.scope
        return None if scope is None else dict(scope.left_out)

    def __len__(self) -> int:
        return self._store.rows

    def __getitem__(self, index: int) -> Row:
        if not is_integer(index):
            raise TypeError(_check.complaint("the index", index, "an integer"))
        if not -len(self) <= index < len(self):
            raise IndexError(_check.complaint("the index", index, f"one of {len(self)} rows"))
        place = int(index) % len(self)
        for run in self._store.held():
            if place < len(run):
                break
            place -= len(run)
        return next(self._rows([run[place : place + 1]]))

    def __iter__(self) -> Iterator[Row]:
        return self._rows(self._store.held())

    def rates(self, by: Grouping = "site", *, confidence: float | None = None) -> dict[Any, Rates]:
        """Gives the rates of the outcomes in each group of trials.

        A site has intervals only if all of its trials are here, so a shard has none.

        Args:
            by: `"site"`, `"layer"`, `"bit"`, or `("layer", "bit")`. Sites are never pooled.
            confidence: that of the intervals; by default the campaign's.

        Returns:
            A dict of `Rates`, with keys like `"weight"`, `("weight", "conv1")`, `("weight", 30)`
            or `("weight", "conv1", 30)`.

        Example:
            >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
            >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
            >>> campaign.run().rates(by="layer")["weight", "0"].trials
            20
        """
        groups = self._groups(self._grouping(by), confidence)
        return {key[0] if len(key) == 1 else key: rates for key, rates in groups.items()}

    def to_csv(self, path: PathLike, by: Grouping | None = None) -> None:
        """Writes a line for each trial, or for each group of trials.

        Args:
            path: the file, which is replaced in one step.
            by: a grouping, as in `rates`. By default each trial has a line.

        Example:
            >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
            >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
            >>> campaign.run().to_csv("trials.csv")
            >>> np.loadtxt("trials.csv", delimiter=",", skiprows=1, usecols=0).shape
            (20,)
        """
        _tables.write_csv(self._destination(path), self._table(by), self._texts())

    def to_pandas(self, by: Grouping | None = None) -> Any:
        """Gives the table that `to_csv` writes. It needs pandas.

        Args:
            by: a grouping, as in `rates`. By default each trial has a row.

        Returns:
            A DataFrame, whose `attrs` hold `parameter_share` and `left_out`.

        Example:
            >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
            >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
            >>> campaign.run().to_pandas(by="site").trials.tolist()
            [20]
        """
        frame = _tables.frame(self._table(by), self._texts())
        frame.attrs.update(parameter_share=self.parameter_share, left_out=self.left_out)
        return frame

    def plot(self, path: PathLike | None = None, rate: str = "harmful") -> Any:
        """Draws one rate for each site, by layer and by bit. It needs matplotlib.

        Args:
            path: where to save the figure, if anywhere. Its extension chooses the format.
            rate: the name of one of the rates or means in `Rates`.

        Returns:
            The matplotlib Figure.

        Example:
            >>> model, images = nn.Sequential(nn.Linear(4, 3)).eval(), torch.randn(5, 4)
            >>> campaign = Campaign(model, images, sites="weight", samples=20, progress=False)
            >>> len(campaign.run().plot(rate="masked").subfigs)
            1
        """
        file = None if path is None else self._destination(path)
        groups = {by: self._groups(["site", *by]) for by in self._groupings()}
        if not groups[()]:
            raise ValueError("Results: there are no trials to plot")
        known = known_rates(next(iter(groups[()].values())))
        figure = figure_of(_check.choice("rate", rate, known), groups)
        if (scope := self._store.header.scope) is not None:
            figure.supxlabel(str(scope).partition("\n")[0], size=8)
        if file is not None:
            save(figure, file)
        return figure

    def __repr__(self) -> str:
        header = self._store.header
        count = f"{len(self):,}" + ("" if self.complete else f" of {header.total:,}")
        shard = "" if self.shard == WHOLE else f" in shard {self.shard}"
        return f"<Results of {count} trials{shard}>"

    def __str__(self) -> str:
        header, groups = self._store.header, self.rates()
        has_intervals = [rates.harmful.low is not None for rates in groups.values()]
        lines = [repr(self)[1:-1]]
        if any(has_intervals):
            lines[0] += f", with {100 * header.plan.confidence:g}% intervals"
        each = f", each on {header.plan.images:,} inputs" if header.plan.per == "dataset" else ""
        for site, rates in groups.items():
            lines.append(f"{site}: {rates.trials:,} trials{each}")
            for name in *OUTCOMES, "accuracy", "clean_accuracy", *METRICS, "detected", "coverage":
                if getattr(rates, name) is not None:
                    lines.append(f"  {name:15}{getattr(rates, name)}")
        if not all(has_intervals):
            lines.append("A rate with no interval is of some trials only, and not the campaign's.")
        lines += migrations.campaign_notes(header.to_json())
        lines.append(str(header.scope or "This file does not say which layers were left out."))
        return "\n".join(lines)

    def _pieces(self, wanted: list[range]) -> Iterator[Piece]:
        for run in wanted:
            for trials, left, own in self._store.header.spans_of(run):
                for rows in self._store.read(own):
                    yield trials, left[: len(rows)], rows
                    left = left[len(rows) :]

    def _rows(self, wanted: list[range]) -> Iterator[Row]:
        header = self._store.header
        flags = header.has_accuracy, header.has_checksums
        for trials, span, rows in self._pieces(wanted):
            step = max(1, _FAULTS_AT_ONCE // trials.most_faults)
            for first in range(0, len(span), step):
                part = span[first : first + step]
                yield from rows_of(header.plan, trials, part, rows[first : first + step], *flags)

    def _groupings(self) -> list[tuple[str, ...]]:
        """Lists the groupings that the campaign allows, the finest last."""
        names = self._store.header.plan.groupings
        return list(dict.fromkeys([(), *((name,) for name in names), names]))

    def _grouping(self, by: Any) -> list[str]:
        known = "site", *self._groupings()[-1]
        names = by if isinstance(by, (tuple, list)) else [by]
        return list(dict.fromkeys(["site", *(_check.choice("by", name, known) for name in names)]))

    def _groups(self, by: list[str], confidence: float | None = None) -> dict[Any, Rates]:
        header = self._store.header
        confidence = header.plan.confidence if confidence is None else confidence
        confidence = open_fraction(_check, "confidence", confidence)
        return rates_by(header, self._pieces(self._store.held()), by, confidence)

    def _texts(self) -> dict[str, list[str]]:
        return categories(self._store.header)

    def _table(self, by: Grouping | None) -> Iterator[_tables.Columns]:
        header = self._store.header
        if by is not None:
            names = self._grouping(by)
            yield _tables.rate_columns(names, self._groups(names), self._texts(), header.scope)
        elif len(self) > 0:
            yield from (columns(header, *piece) for piece in self._pieces(self._store.held()))
        else:
            one = columns(header, header.plan.trials[0], range(1), np.zeros(1, header.row_type))
            yield {name: values[:0] for name, values in one.items()}

    @staticmethod
    def _destination(path: PathLike) -> str:
        file = path_of(_check, path)
        if os.path.exists(file):
            if not os.path.isfile(file):
                raise ValueError(_check.complaint("path", file, "a regular file, or a new one,"))
            with open(file, "rb") as existing:
                if existing.read(len(MAGIC)) == MAGIC:
                    raise ValueError(f"Results: {file!r} holds results. Choose another path.")
        return file
