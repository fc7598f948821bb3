"""Keeps torch.compile out of a campaign.

A pass with faults cannot be compiled, and compiled code rounds differently. So a compiled clean
pass would make every masked fault look like a change.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch

# The stance is the whole process's, and campaigns on several threads may end in any order.
_lock, _stance = threading.Lock(), contextlib.ExitStack()
_users = 0


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    global _users
    with _lock:
        if not _users:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _stance.close()
