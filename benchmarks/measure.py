"""Timing, peak memory, tables and the command line, for every benchmark."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

Work = Callable[[], object]

_WARM_UPS = 2
_SAMPLES = 9


def gpu_ms(work: Work) -> float:
    """The median time of calls made back to back, so host time counts when it is the limit."""
    for _ in range(_WARM_UPS):
        work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(_SAMPLES + 1)]
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))


def graph_ms(work: Work, repeats: int = 1) -> float:
    """The median time of `work`, replayed from a CUDA graph that holds it this many times."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            work()
    return gpu_ms(graph.replay) / repeats


def in_turns(measure: Callable[[Work], float], *works: Work) -> list[float]:
    """Each one's median over five turns. A card that has been busy slows down."""
    turns = [[measure(work) for work in works] for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def cpu_ms(work: Work, samples: int = 3, warm_up: bool = True) -> float:
    if warm_up:
        work()
    times = []
    for _ in range(samples):
        start = time.perf_counter()
        work()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def peak_megabytes(work: Work) -> float:
    """The most GPU memory that `work` holds at once, beyond what was allocated before it."""
    work()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def _figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |", flush=True)


def print_comparison(title: str, unit: str, figures: dict[str, dict[str, float]]) -> None:
    """Prints each case's figures. All but the first come with their ratio to the first."""
    ours, *peers = next(iter(figures.values()))
    rows = [
        [
            case,
            _figure(row[ours]),
            *(f"{_figure(row[p])} ({row[p] / row[ours]:.2f}x)" for p in peers),
        ]
        for case, row in figures.items()
    ]
    means = (statistics.geometric_mean(r[p] / r[ours] for r in figures.values()) for p in peers)
    rows.append(["geometric mean", "", *(f"**{mean:.2f}x**" for mean in means)])
    print_table(title, [unit, ours, *peers], rows)


def run_suites(
    description: str | None,
    suites: Mapping[str, Callable[[Any], None]],
    shapes: Mapping[str, Any],
    fields: str,
    make_shape: Callable[..., Any],
) -> None:
    """Runs the suites that the command line names. Only the one called `cpu` needs no GPU."""

    def parse_shape(text: str) -> tuple[str, Any]:
        if text in shapes:
            return text, shapes[text]
        sizes = text.split(",")
        if len(sizes) != len(fields.split(",")) or not all(s.isdecimal() and int(s) for s in sizes):
            raise argparse.ArgumentTypeError(f"{text!r} is neither {fields} nor one of {[*shapes]}")
        return text, make_shape(*map(int, sizes))

    gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--suites", nargs="+", choices=suites, default=suites if gpu else ["cpu"])
    parser.add_argument(
        "--shapes", nargs="+", type=parse_shape, default=shapes, help=f"{fields}, or of {[*shapes]}"
    )
    options = parser.parse_args()
    if not gpu and set(options.suites) != {"cpu"}:
        parser.error("no GPU was found, and only the cpu suite runs without one")
    card = (
        f", {torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}" if gpu else ""
    )
    print(f"torch {torch.__version__}{card}")
    for suite in options.suites:
        suites[suite](dict(options.shapes))
