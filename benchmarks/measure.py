"""Timing and peak memory, for every benchmark."""

import math
import os
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

Work = Callable[[], object]

_WARM_UPS = 2
_SAMPLES = 9
_TURN_MS = 20


def cudnn_at_its_best(tf32: bool) -> AbstractContextManager[None]:
    """For every cuDNN convolution here: PyTorch keeps a shape's first engine, tuned or not."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=tf32)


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


def captured(work: Work, repeats: int) -> Work:
    """Replays a CUDA graph that holds `work` this many times. Keep its tensors alive meanwhile."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(repeats):
            work()
    return graph.replay


def graph_ms(work: Work, repeats: int = 1) -> float:
    return gpu_ms(captured(work, repeats)) / repeats


def in_turns(*works: Work) -> list[float]:
    """Each one's median microseconds over five turns. A card that has been busy slows down."""
    turns = [[1000 * gpu_ms(work) for work in works] for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def graphs_in_turns(*works: Work, repeats: int) -> list[float]:
    return [time / repeats for time in in_turns(*(captured(work, repeats) for work in works))]


def eager_ms(*works: Work) -> list[float]:
    """Each one's median time by the clock over five turns, each of calls made back to back."""

    def turn(work: Work, calls: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start) / calls

    for work in works:
        turn(work, _WARM_UPS)
    counts = [math.ceil(_TURN_MS / turn(work, 1)) for work in works]
    turns = [list(map(turn, works, counts)) for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def cpu_ms(
    work: Work,
    samples: int = 3,
    warm_up: bool = True,
    clock: Callable[[], float] = time.perf_counter,
) -> float:
    if warm_up:
        work()
    times = []
    for _ in range(samples):
        start = clock()
        work()
        times.append(1000 * (clock() - start))
    return statistics.median(times)


def processor_ms_in_turns(*works: Work) -> list[float]:
    """Each one's median over several turns. Time that goes to other processes does not count."""

    def once(work: Work) -> float:
        start = time.process_time()
        work()
        return 1000 * (time.process_time() - start)

    turns = [[once(work) for work in works] for _ in range(_WARM_UPS + _SAMPLES)]
    return [statistics.median(times) for times in zip(*turns[_WARM_UPS:], strict=True)]


def peak_megabytes(work: Work, warm_up: bool = True) -> float:
    """The most GPU memory that `work` holds at once, beyond what was allocated before it."""
    if warm_up:
        work()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


class HostMemory:
    """Samples the process's resident memory in a `with`. The system's own peak is of all time."""

    def __enter__(self) -> "HostMemory":
        self.peak_megabytes, self._done = 0.0, threading.Event()
        self._sampler = threading.Thread(target=self._sample)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()

    def _sample(self) -> None:
        while not (self.peak_megabytes and self._done.wait(0.02)):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            self.peak_megabytes = max(self.peak_megabytes, pages * os.sysconf("SC_PAGESIZE") / 1e6)
