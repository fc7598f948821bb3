"""Keeps torch.compile out of a campaign's thread.

A pass with faults cannot be compiled, and compiled code rounds differently. So a compiled clean
pass would make every masked fault look like a change. `torch.compiler.set_stance` would change the
bits and the speed of every other thread's models too.
"""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ..._core import torch_private

_lock = threading.Lock()
_depths: Counter[int] = Counter()  # for each thread that is inside `eagerly`


class _Stance:
    """Takes the place of the process's stance, which the other threads go on seeing."""

    def __init__(self, others: Any) -> None:
        self.others = others

    def __getattr__(self, name: str) -> Any:
        is_eager = name == "stance" and threading.get_ident() in _depths
        return "force_eager" if is_eager else getattr(self.others, name)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    dynamo: Any = torch_private.eval_frame
    thread = threading.get_ident()
    with _lock:
        _depths[thread] += 1
        if not isinstance(dynamo._stance, _Stance):
            dynamo._stance = _Stance(dynamo._stance)
    try:
        yield
    finally:
        with _lock:
            _depths[thread] -= 1
            if not _depths[thread]:
                del _depths[thread]
            if not _depths and isinstance(dynamo._stance, _Stance):
                dynamo._stance = dynamo._stance.others
