"""How faults reach a layer: through an attribute in which each thread has entries of its own."""

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
from numpy.lib.recfunctions import require_fields

from .places import NO_ROWS, ROW, Places

# Gives the ROWs that are to strike the call that is under way.
Source = Callable[[Places], np.ndarray]

# Held while an Attachment is put on a module or taken off, and never while a model runs.
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entries: list[Any] = []  # the oldest first


class Attachment:
    """An attribute that stays on a module while any thread has an entry in it."""

    def __init__(self, module: Any, replaced: Any) -> None:
        self.module, self.replaced = module, replaced
        self.thread, self._users = _Thread(), 0

    @classmethod
    @contextmanager
    def holding(cls, module: Any, name: str, entry: Any) -> Iterator[None]:
        attributes = vars(module)
        with _lock:
            attachment = attributes.get(name)
            if not isinstance(attachment, cls):
                attachment = attributes[name] = cls(module, attachment)
            attachment._users += 1
        entries = attachment.thread.entries  # Another thread may be the one to end the block.
        entries.append(entry)
        try:
            yield
        finally:
            entries.remove(entry)
            with _lock:
                attachment._users -= 1
                if not attachment._users and attributes.get(name) is attachment:
                    if attachment.replaced is None:
                        del attributes[name]
                    else:
                        attributes[name] = attachment.replaced


class _Sources(Attachment):
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the layer has none."""
        return type(None), ()


def _rows_of(sources: Sequence[Source], places: Places) -> np.ndarray:
    found = [rows for source in tuple(sources) if len(rows := source(places))]
    if len(found) > 1:
        return np.concatenate([require_fields(rows, ROW) for rows in found])
    return found[0] if found else NO_ROWS


class Tappable:
    """A layer that takes faults. While no thread has any for it, `_fault_sources` is None."""

    _fault_sources: _Sources | None = None

    @property
    def _tap(self) -> Source | None:
        """All of this thread's sources as one, if it has any."""
        sources = self._fault_sources
        if sources is None or not sources.thread.entries:
            return None
        return functools.partial(_rows_of, sources.thread.entries)

    def _foreseen_places(self) -> Places | None:
        """What is known of its sites before it is called, if anything is."""
        raise NotImplementedError


def tapping(layer: Tappable, source: Source) -> AbstractContextManager[None]:
    """In the block, `source` gives faults to this thread's calls of the layer."""
    return _Sources.holding(layer, "_fault_sources", source)
