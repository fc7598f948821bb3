"""Runs the benchmarks, and writes their tables into docs/performance.md as they are measured.

Then it draws the chart and the README's figures from that page. A suite that fails, or needs a GPU
that is missing, leaves its old tables. For other shapes, see `python -m benchmarks.lstm --help`.
"""

import argparse
import math
import shutil
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

from . import page, summary
from .worker import Failure, Worker

FAMILIES = "lstm", "faults", "int8", "conv", "histogram", "rnn"
# What matters most comes first, and what takes longest last.
ORDER = (
    *("lstm.float16", "lstm.bfloat16", "lstm.tf32", "lstm.ragged"),
    *("rnn.models", "rnn.step", "rnn.gru", "rnn.projected", "rnn.host", "rnn.resets"),
    *("faults.speed", "faults.hooks", "faults.protections", "faults.memory"),
    *("lstm.float32", "lstm.bidirectional", "lstm.memory", "lstm.sizes", "rnn.sizes"),
    *("int8.layers", "int8.throughput", "int8.variations", "lstm.tiers", "int8.tiers"),
    *("conv.layers", "conv.variations", "conv.gradients", "conv.model"),
    *("histogram.exact", "histogram.binned", "histogram.layouts", "histogram.scenes"),
    *("histogram.loss", "histogram.cub", "histogram.photographs", "histogram.awkward"),
    *("rnn.float32", "rnn.errors", "lstm.compiled", "rnn.flashrnn", "int8.models"),
    *(f"{family}.cpu" for family in FAMILIES),
)


def named(text: str) -> list[str]:
    found = [name for name in ORDER if text.lower() in (name, *name.split("."))]
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} names none of {', '.join(ORDER)}")
    return found


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return float(text)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.epilog = f"The suites: {', '.join(ORDER)}."
    add = parser.add_argument
    add("names", nargs="*", type=named, help="as lstm, lstm.float16 or cpu; by default, all")
    add("--skip", nargs="+", type=named, default=[], metavar="NAME", help="leave these out")
    add("--limit", type=seconds, metavar="SECONDS", help="stop a suite that takes longer")
    only = parser.add_mutually_exclusive_group().add_argument
    only("--page", type=Path, help="write into this copy of the page, and change nothing else")
    only("--draw", action="store_true", help="measure nothing: only draw the chart and figures")
    options = parser.parse_args(arguments)
    skipped = {name for names in options.skip for name in names}
    chosen = dict.fromkeys(name for names in options.names or [ORDER] for name in names)
    options.names = [name for name in chosen if name not in skipped]
    try:
        if options.page and not options.page.exists():
            shutil.copyfile(page.PAGE, options.page)
        if options.page and page.blocks(options.page).keys() != page.blocks(page.PAGE).keys():
            parser.error(f"--page: {options.page} is not a copy of {page.PAGE}")
    except (OSError, UnicodeError) as error:
        parser.error(f"--page: {error}")
    return options


def measure(names: list[str], target: Path, limit: float | None) -> list[str]:
    """Returns the suites that failed."""
    failed = []
    with closing(Worker()) as worker:
        for name in names:
            start, outcome = (
                time.perf_counter(),
                "skipped, since no GPU was found, or its peer is not installed",
            )
            try:
                for table, stamp in worker.run(f"{__package__}.{name}", limit):
                    print(table.report(stamp), flush=True)
                    page.write(target, table, f"`{name}`: {stamp}")
                    outcome = "written"
            except Failure as failure:
                failed.append(name)
                outcome = f"FAILED: {failure}"
            print(f"{name}: {time.perf_counter() - start:.1f} s, {outcome}", flush=True)
    return failed


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    try:
        names = [] if options.draw else options.names
        failed = measure(names, options.page or page.PAGE, options.limit)
    finally:
        if not options.page:
            summary.draw(page.ROOT)
    if failed:
        sys.exit(f"These suites failed, and their old tables stand: {' '.join(failed)}")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # It ends the worker too.
    main()
