"""Sets out what was converted and what was not."""

from collections.abc import Sequence

from ._plan import Summary


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    if not rows:
        return []
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    return [*("  ".join(map(str.ljust, row, widths)).rstrip() for row in (heads, *rows)), ""]


def format_report(summary: Summary) -> str:
    converted = [
        [*row, "" if effect is None else f"{effect:.2%}"] for *row, effect in summary.converted
    ]
    measure = "own error" if summary.multiply_adds is None else "effect"
    lines = _table(("8-bit layer", "work", "output", measure), converted)
    lines += _table(("float layer", "type", "reason"), summary.left_float)
    lines += _table(("runs its Python", "type", "reason"), summary.closed)
    if summary.multiply_adds is not None and summary.crossings is not None:
        work, whole, convolutions, all_convolutions = summary.multiply_adds
        into, out_of = summary.crossings
        lines += [
            f"Multiply-adds in int8: {work / (whole or 1):.1%}, "
            f"and {convolutions / (all_convolutions or 1):.1%} of the convolutions'.",
            f"Crossings between float and int8: {into + out_of} ({into} in, {out_of} out).",
        ]
        if work * 2 < whole:
            lines.append("Warning: under half of the work is in int8.")
    counts = f"8-bit layers: {len(converted)}. Float layers: {len(summary.left_float)}."
    return "\n".join([*lines, f"{counts} Error of the model's output: {summary.error:.2%}."])
