"""The results file: which rows it holds, and how more are added. `_records.py` has its bytes."""

import bisect
import contextlib
import fcntl
import json
import os
import stat
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ..._core import migrations
from .._files import sync, sync_folder_of
from . import _records
from ._header import Header
from ._records import MAGIC, OPENING, VERSION, Record

ROWS_AT_ONCE = 1 << 15


def _first_row(record: Record) -> int:
    return record.rows.start


class Store:
    """A results file. It is held open, so it can be read even after it is moved or deleted.

    Rows are counted within the shard. Damage may leave gaps between those that it holds.
    """

    header: Header
    _tag: bytes
    _end: int  # of the last sound record

    def __init__(self, caller: str, path: str | None, flags: int) -> None:
        self.caller, self.path = caller, path
        self.rows = 0  # how many it holds
        self._records: list[Record] = []  # in the order of their rows
        self._suspects: list[range] = []
        self._missing: list[range] = []
        self._lost_bytes = 0
        self._sync_soon: Callable[[], None] = lambda: None
        if path is None:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())
        else:
            self._file = os.open(path, flags | os.O_NONBLOCK, 0o666)  # A pipe would block.
        weakref.finalize(self, os.close, self._file)
        if not stat.S_ISREG(os.fstat(self._file).st_mode):
            raise self._error("is not a regular file")

    def __reduce__(self) -> Any:
        raise TypeError("Results cannot be pickled or copied: open its file again by its path")

    @classmethod
    def reading(cls, caller: str, path: str) -> "Store":
        store = cls(caller, path, os.O_RDONLY)
        store._scan()
        if store._lost_bytes and store._missing:
            lost = f"has {store._lost_bytes:,} bytes that are damaged or cut short"
            problem = f"{lost}. Run its campaign again for the trials that it lacks."
            warnings.warn(str(store._error(problem)), stacklevel=3)
        return store

    @classmethod
    @contextlib.contextmanager
    def writing(
        cls,
        caller: str,
        path: str | None,
        header: Header,
        in_version_of: Callable[[Header], Header] | None = None,
    ) -> Iterator["Store"]:
        """Starts the file, or checks that it is this shard's. Until then it changes nothing.

        `in_version_of(stored)` gives the same campaign's header in the stored one's version.
        """
        store = cls(caller, path, os.O_RDWR | os.O_CREAT)
        with store._locked():
            text = json.dumps(header.to_json()).encode()
            needs_start = store._needs_start(text, header.row_type.itemsize)
            if needs_start:
                store._write(0, _records.start_of(text))
            store._scan()
            store._require(in_version_of(store.header) if in_version_of else header)
            if store._missing and not needs_start:
                os.ftruncate(store._file, store._end)
                store._write(0, OPENING)
            with contextlib.nullcontext() if path is None else store._syncing(path):
                yield store

    def held(self) -> list[range]:
        ends = [0, *(end for gap in self._missing for end in (gap.start, gap.stop))]
        runs = map(range, ends[::2], [*ends[1::2], self.header.total])
        return [run for run in runs if run]

    def missing(self) -> list[range]:
        return list(self._missing)

    def append(self, rows: np.ndarray) -> None:
        """Adds the first rows that are missing, which must lie in one gap."""
        gap = self._missing[0]
        record = self._add(gap[: len(rows)], rows.tobytes())
        bisect.insort(self._records, record, key=_first_row)
        self._missing[:1] = [gap[len(rows) :]] if len(rows) < len(gap) else []
        self.rows += len(rows)

    def suspect(self, count: int) -> None:
        """Notes that one of the next `count` trials has ended a CUDA context."""
        self._suspects.append(self._add(self._missing[0][:count], b"").rows)

    def next_is_suspect(self) -> bool:
        return any(self._missing[0].start in rows for rows in self._suspects)

    def read(self, wanted: range) -> Iterator[np.ndarray]:
        """Yields rows that the file holds, in pieces whose size does not depend on the records."""
        row = self.header.row_type
        held, piece = bytearray(), ROWS_AT_ONCE * row.itemsize
        first = bisect.bisect(self._records, wanted.start, key=_first_row) - 1
        for record in self._records[
            first : bisect.bisect_left(self._records, wanted.stop, key=_first_row)
        ]:
            data = os.pread(self._file, record.end - record.start, record.start)
            if zlib.crc32(data) != record.checksum:
                raise self._error(f"has changed since it was opened, at byte {record.start}")
            rows = np.frombuffer(data[-len(record.rows) * row.itemsize :], row)
            start, stop = (max(end - record.rows.start, 0) for end in (wanted.start, wanted.stop))
            held += rows[start:stop].tobytes()
            while len(held) >= piece:
                yield np.frombuffer(held[:piece], row)
                del held[:piece]
        if held:
            yield np.frombuffer(held, row)

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self.caller}: {self.path or 'a temporary file'!r} {problem}")

    def _size(self) -> int:
        return os.fstat(self._file).st_size

    def _write(self, offset: int, data: bytes) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self._file, data[written:], offset + written)

    def _add(self, rows: range, payload: bytes) -> Record:
        start, data = self._end, _records.packed(self._tag, rows, payload)
        self._write(start, data)
        self._end += len(data)
        self._sync_soon()
        return Record(rows, not payload, start, self._end, zlib.crc32(data))

    @contextlib.contextmanager
    def _syncing(self, path: str) -> Iterator[None]:
        """Another thread waits for the disk, so that the campaign does so only at its end."""

        def sync_soon() -> None:
            for done in [each for each in syncs if each.done()]:
                syncs.remove(done)
                done.result()
            if all(each.running() or each.done() for each in syncs):  # A queued one would do.
                syncs.append(disk.submit(sync, self._file))

        with ThreadPoolExecutor(1) as disk:
            syncs: list[Future[None]] = [disk.submit(sync_folder_of, path)]
            self._sync_soon = sync_soon
            sync_soon()
            try:
                yield
            finally:
                syncs.append(disk.submit(sync, self._file))
        for each in syncs:
            each.result()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                stack.callback(fcntl.flock, self._file, fcntl.LOCK_UN)
            except BlockingIOError:
                problem = "is being written by another campaign. Each shard needs its own file."
                raise self._error(problem) from None
            except OSError as error:
                problem = f"cannot be locked ({error.strerror}), so let nothing else write to it"
                warnings.warn(str(self._error(problem)), stacklevel=2)
            yield

    def _needs_start(self, header: bytes, row_bytes: int) -> bool:
        """Whether the file is new, or is this campaign's and has lost its header."""
        start = _records.start_of(header)
        found = os.pread(self._file, len(start), 0)
        if found == start:
            return False
        # After a power cut, bytes that never reached the disk read as zeros.
        is_unwritten = all(byte in (0, own) for byte, own in zip(found, start, strict=False))
        if is_unwritten and self._size() <= len(start):
            return len(found) == len(start) or start.startswith(found)
        is_damaged = (
            found.startswith(OPENING) and _records.frame_at(self._file, len(OPENING))[0] is None
        )
        own = _records.records(self._file, _records.tag_of(header), len(start), row_bytes)
        return (is_unwritten or is_damaged) and next(own, None) is not None

    def _scan(self) -> None:
        opening = os.pread(self._file, len(OPENING), 0)
        if len(opening) < len(OPENING) or not opening.startswith(MAGIC):
            raise self._error("is not a campaign's results file, or its start is damaged")
        if not 1 <= (version := int.from_bytes(opening[len(MAGIC) :], "little")) <= VERSION:
            raise self._error(f"has format version {version}, but only 1 to {VERSION} can be read")
        text, first = _records.frame_at(self._file, len(OPENING))
        if text is None:
            raise self._error("has a damaged header. Only the campaign that wrote it can mend it.")
        stored = migrations.campaign_header(json.loads(text))
        self.header, self._tag = Header.from_json(stored), _records.tag_of(text)
        frames = migrations.campaign_frames(stored, self._file, first, _records.frame_at)
        found = [Record(**fields) for fields in frames]
        start, row_bytes = found[-1].end if found else first, self.header.row_type.itemsize
        found += _records.records(self._file, self._tag, start, row_bytes)
        self._end = found[-1].end if found else first
        self._lost_bytes = self._size() - first - sum(each.end - each.start for each in found)
        self._suspects = [each.rows for each in found if each.are_suspects]
        self._index([each for each in found if not each.are_suspects])

    def _index(self, found: list[Record]) -> None:
        row = 0
        for record in sorted(found, key=_first_row):
            if record.rows.start >= row:  # One that was unreadable for a while has been run again.
                self._records.append(record)
                self._missing.append(range(row, record.rows.start))
                row = record.rows.stop
        self._missing = [gap for gap in (*self._missing, range(row, self.header.total)) if gap]
        self.rows = self.header.total - sum(map(len, self._missing))

    def _require(self, wanted: Header) -> None:
        difference = self.header.difference(wanted)
        if difference is None and self.header.shard != wanted.shard:
            difference = f"shard={self.header.shard}, not {wanted.shard}"
        if difference:
            raise self._error(f"holds a campaign with {difference}. Choose another path.")
