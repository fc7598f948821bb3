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
    """Waits until the file is on the disk, if its file system can tell."""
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
    """Waits until a new file's name is on the disk."""
    _sync_path(os.path.dirname(os.path.realpath(path)))


@contextlib.contextmanager
def whole(path: str) -> Iterator[str]:
    """Yields a path at which to write a file or a folder, which then replaces `path` in one step.

    A folder that is already there is filled instead: it may be a mount point, or a shell's
    working directory.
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
