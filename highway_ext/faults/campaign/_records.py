"""The bytes of a results file. Numbers are little-endian.

A file is `MAGIC`, a 32-bit version, a frame that holds the header in JSON, and then records.
The header decides which of `_row_types.py` the rows have.

| part | what it holds |
| --- | --- |
| frame | its payload's length and CRC-32, a CRC-32 of those and of its offset, and the payload |
| record | the tag, a CRC-32 of all that follows, its first row, a count, a kind, and any rows |

The tag is a digest of the header. It marks a record as this campaign's, and lets a reader find the
next one after damage. Since a record numbers its rows, lost ones are added again at the end.
"""

import hashlib
import os
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

MAGIC = b"highway_ext fault campaign\n"
VERSION = 3
OPENING = MAGIC + struct.pack("<I", VERSION)

_FRAME = struct.Struct("<III")
_MARK = struct.Struct("<8sI")  # a record's tag and checksum
_ABOUT = struct.Struct("<QI?")  # its first row, its count, and whether they are suspects
_SEARCHED_AT_ONCE = 1 << 16  # bytes


class Record(NamedTuple):
    """An undamaged record.

    A record of suspects holds no rows. It says that one of those trials ended a CUDA context.
    """

    rows: range  # counted within the shard
    are_suspects: bool
    start: int  # in the file
    end: int
    checksum: int  # of the bytes from `start` to `end`


def _seal(offset: int, length: int, checksum: int) -> int:
    return zlib.crc32(struct.pack("<QII", offset, length, checksum))


def start_of(header: bytes) -> bytes:
    """Returns all the bytes that come before the first record."""
    sums = len(header), zlib.crc32(header)
    return OPENING + _FRAME.pack(*sums, _seal(len(OPENING), *sums)) + header


def tag_of(header: bytes) -> bytes:
    return hashlib.sha256(header).digest()[:8]


def frame_at(file: int, offset: int) -> tuple[bytes | None, int]:
    """Returns a frame's payload and its end.

    The payload is None if it is damaged, and the end is `offset` if the length is damaged too.
    """
    found = os.pread(file, _FRAME.size, offset).ljust(_FRAME.size, b"\0")
    length, checksum, seal = _FRAME.unpack(found)
    end = offset + _FRAME.size + length
    if seal != _seal(offset, length, checksum) or end > os.fstat(file).st_size:
        return None, offset
    payload = os.pread(file, length, offset + _FRAME.size)
    return payload if zlib.crc32(payload) == checksum else None, end


def packed(tag: bytes, rows: range, payload: bytes) -> bytes:
    """Returns a record's bytes. With no payload, the rows are suspects."""
    body = _ABOUT.pack(rows.start, len(rows), not payload) + payload
    return _MARK.pack(tag, zlib.crc32(body)) + body


def _next_tag(file: int, tag: bytes, offset: int) -> int | None:
    while len(piece := os.pread(file, _SEARCHED_AT_ONCE, offset)) >= len(tag):
        if (place := piece.find(tag)) >= 0:
            return offset + place
        offset += len(piece) - len(tag) + 1
    return None


def _record_at(file: int, start: int, size: int, row_bytes: int) -> Record | None:
    length = _MARK.size + _ABOUT.size
    head = os.pread(file, length, start).ljust(length, b"\0")
    first, count, are_suspects = _ABOUT.unpack_from(head, _MARK.size)
    length += 0 if are_suspects else count * row_bytes
    if start + length > size:
        return None
    data = os.pread(file, length, start)
    if zlib.crc32(data[_MARK.size :]) != _MARK.unpack_from(head)[1]:
        return None
    return Record(
        range(first, first + count), are_suspects, start, start + length, zlib.crc32(data)
    )


def records(file: int, tag: bytes, offset: int, row_bytes: int) -> Iterator[Record]:
    """Yields the undamaged records from `offset` on."""
    size = os.fstat(file).st_size
    while (start := _next_tag(file, tag, offset)) is not None:
        record = _record_at(file, start, size, row_bytes)
        if record is not None:
            yield record
        offset = start + 1 if record is None else record.end
