"""Runs cases in a process each, so that torch.compile works on them all at once."""

import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import BrokenBarrierError
from typing import Any

_BYTES_OF_A_PROCESS = 4 << 30
_MOST_AT_ONCE = 32
_shared: dict[str, Any] = {}


@contextmanager
def turn() -> Iterator[None]:
    """Gives a case the machine to itself, while the others wait. All take the same turns."""
    _shared["barrier"].wait()
    with _shared["lock"]:
        yield
    _shared["barrier"].wait()


def _start(barrier: Any, lock: Any, threads: int) -> None:
    _shared.update(barrier=barrier, lock=lock)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads))


def _run(function: Callable[[Any], object], case: Any) -> object:
    try:
        return function(case)
    except BrokenBarrierError:
        return None  # Another case has the error to report.
    except BaseException:
        _shared["barrier"].abort()
        raise


def each_apart(function: Callable[[Any], object], cases: Sequence[Any]) -> list[Any]:
    context, cores = multiprocessing.get_context("spawn"), len(os.sched_getaffinity(0))
    results: list[Any] = []
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    most = max(min(2 * cores, memory // _BYTES_OF_A_PROCESS, _MOST_AT_ONCE), 2)
    while group := cases[len(results) :][:most]:
        shared = context.Barrier(len(group)), context.Lock(), max(cores // len(group), 1)
        with ProcessPoolExecutor(len(group), context, _start, shared) as pool:
            results += pool.map(partial(_run, function), group)
    return results
