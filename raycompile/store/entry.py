"""One entry's bytes, in format 1:

    "RAYC" | 1 | seconds since 1970 when written (8 bytes, big-endian) | SHA-256 | zlib stream

The SHA-256 covers ``KIND/KEY``, the 13 bytes before it and the zlib stream,
so a file under another name is damaged.
"""

import hashlib
import struct
import time
import zlib

from raycompile.jobs.store_spec import Name

FORMAT = 1
MAX_BYTES = 2**30

_MAGIC = b"RAYC"
_HEADER = struct.Struct(">4sBQ")
_BODY_AT = _HEADER.size + hashlib.sha256().digest_size


class DamagedError(Exception):
    """An entry fails its checksum or does not decompress."""


def _checksum(name: Name, header: bytes, body: bytes) -> bytes:
    digest = hashlib.sha256(f"{name.kind}/{name.key}".encode() + header)
    digest.update(body)
    return digest.digest()


def encode(name: Name, value: bytes) -> bytes:
    header, body = _HEADER.pack(_MAGIC, FORMAT, int(time.time())), zlib.compress(value, 1)
    return header + _checksum(name, header, body) + body


def decode(name: Name, data: bytes) -> bytes:
    header, checksum, body = data[: _HEADER.size], data[_HEADER.size : _BODY_AT], data[_BODY_AT:]
    if checksum != _checksum(name, header, body) or _HEADER.unpack(header)[:2] != (_MAGIC, FORMAT):
        raise DamagedError(f"{name.kind}/{name.key} fails its checksum")
    inflater = zlib.decompressobj()
    try:
        value = inflater.decompress(body, MAX_BYTES)
    except zlib.error as error:
        raise DamagedError(f"{name.kind}/{name.key} does not decompress: {error}") from None
    if not inflater.eof:
        raise DamagedError(f"{name.kind}/{name.key} is cut short, or holds more than {MAX_BYTES:,} bytes")
    return value
