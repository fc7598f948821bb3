"""Paths, and files that appear whole or not at all."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from .._core.arguments import Checks

PathLike = str | os.PathLike[str]


def path_of(check: Checks, value: Any, name: str = "path") -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(check.complaint(name, value, "a str or a Path"))
    if not os.fspath(value):
        raise ValueError(check.complaint(name, value, "a name"))
    return os.path.expanduser(os.fsdecode(value))


def sync(file: int) -> None:
    """Waits until it is on the disk. Some file systems have no way to tell."""
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def _sync_path(path: str) -> None:
    with contextlib.suppress(PermissionError):  # A folder may take files, and refuse to be read.
        file = os.open(path, os.O_RDONLY)
        try:
            sync(file)
        finally:
            os.close(file)


def sync_folder_of(path: str) -> None:
    """Takes a new file's name to the disk."""
    _sync_path(os.path.dirname(os.path.realpath(path)))


@contextlib.contextmanager
def whole(path: str) -> Iterator[str]:
    """A place to write a file or a folder, which then takes the place of `path` in one step.

    A folder that is already there is filled instead: it may be a mount, or a shell's own.
    """
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "Its folder does not exist", path)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch:
        written = os.path.join(scratch, name)
        yield written
        if os.path.isdir(target) and os.path.isdir(written):
            for entry in os.listdir(written):
                shutil.move(os.path.join(written, entry), target)
        else:
            _sync_path(written)
            os.replace(written, target)
    sync_folder_of(target)
