"""What the headers of a program or shared library say, if it is 64-bit and little-endian ELF."""

import contextlib
import os
import struct
from typing import BinaryIO, NamedTuple

_MAGIC = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<32xQQ6xHHHH2x")
_PT_NOTE = 4
_BUILD_ID = b"\x03\0\0\0GNU\0"  # The type and the owner of the note, which follow its length.


class _Header(NamedTuple):
    segments_at: int
    sections_at: int
    segment_bytes: int
    segments: int
    section_bytes: int
    sections: int


def _header(file: BinaryIO) -> _Header | None:
    start = os.pread(file.fileno(), _HEADER.size, 0)
    return (
        _Header(*_HEADER.unpack(start)) if len(start) == _HEADER.size and start.startswith(_MAGIC) else None
    )


def is_cut_short(file: BinaryIO) -> bool:
    """The table of sections comes last."""
    if (it := _header(file)) is None:
        return False
    return os.fstat(file.fileno()).st_size < it.sections_at + it.section_bytes * it.sections


def build_id(file: BinaryIO) -> bytes | None:
    """What the linker derived from the file's content."""
    if (header := _header(file)) is None:
        return None
    table = os.pread(file.fileno(), header.segment_bytes * header.segments, header.segments_at)
    with contextlib.suppress(struct.error):  # The file is cut short.
        for index in range(header.segments):
            kind, offset, size = struct.unpack_from("<I4xQ16xQ", table, index * header.segment_bytes)
            notes = os.pread(file.fileno(), size, offset) if kind == _PT_NOTE else b""
            before, found, after = notes.partition(_BUILD_ID)
            if found:
                return after[: int.from_bytes(before[-4:], "little")]
    return None
