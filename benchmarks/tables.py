"""What a suite yields, and how its figures are written."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

TIMES = "\N{MULTIPLICATION SIGN}"
MEAN, WORST = "geometric mean", "the worst"

Figures = Mapping[str, Mapping[str, float]]  # by row, then by column


class Table(NamedTuple):
    name: str  # of its place in docs/performance.md
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    packages: Sequence[str] = ()  # whose versions matter, beside torch's

    def markdown(self) -> str:
        lines = self.header, ["---"] * len(self.header), *self.rows
        return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

    def report(self, stamp: str) -> str:
        return f"\n{self.title}\n\n{self.markdown()}\n\n{stamp}\n"


def figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def ratio(value: float) -> str:
    return f"{value:.2f}{TIMES}"


def comparison(
    unit: str, *groups: Figures, inverse: bool = False
) -> tuple[list[str], list[list[str]]]:
    """A header and rows. In each group of columns, the rest come with their ratio to the first."""
    header, rows, means = [unit], {case: [case] for case in groups[0]}, [MEAN]
    for figures in groups:
        first, *rest = next(iter(figures.values()))
        header += [first, *rest]
        for column in first, *rest:
            ratios = []
            for case, row in figures.items():
                ratios.append((row[column] / row[first]) ** (-1 if inverse else 1))
                beside = "" if column == first else f" ({ratio(ratios[-1])})"
                rows[case].append(figure(row[column]) + beside)
            mean = statistics.geometric_mean(ratios)
            means.append("" if column == first else f"**{ratio(mean)}**")
    return header, [*rows.values(), means]
