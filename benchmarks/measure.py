"""Timing, peak memory and tables, for every benchmark."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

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


def graph_ms(work: Work) -> float:
    """The median time of a replay, with `work` captured in a CUDA graph."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    return gpu_ms(graph.replay)


def cpu_ms(work: Work, samples: int = 3) -> float:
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


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n{title}\n")
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |", flush=True)


def print_comparison(title: str, unit: str, figures: dict[str, dict[str, float]]) -> None:
    """Prints each case's figures. The first is ours, and each peer's comes with its ratio to it."""
    ours, *peers = next(iter(figures.values()))
    rows = [
        [case, f"{row[ours]:.3g}", *(f"{row[p]:.3g} ({row[p] / row[ours]:.2f}x)" for p in peers)]
        for case, row in figures.items()
    ]
    means = (statistics.geometric_mean(r[p] / r[ours] for r in figures.values()) for p in peers)
    rows.append(["geometric mean", "", *(f"**{mean:.2f}x**" for mean in means)])
    print_table(title, [unit, ours, *peers], rows)
