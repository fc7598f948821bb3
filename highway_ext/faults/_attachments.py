"""Attributes that stay on a module while any thread needs them."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# It is held while an Attachment is put on a module or taken off, and never while a model runs.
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
        """Adds `entry` for this thread to the module's attribute `name`, until the block ends."""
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
