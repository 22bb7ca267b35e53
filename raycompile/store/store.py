"""The store: the format's number in ``FORMAT``, the size cap in ``CAP``, and entries at ``v1/KIND/KE/KEY``.

It has no index, so any number of processes on any number of machines can use it at once.
"""

import itertools
import logging
import math
import os
import random
import re
import time
from collections.abc import Iterator, Sequence

from raycompile.errors import RaycompileError
from raycompile.jobs.store_spec import KINDS, NO_CAP, Name
from raycompile.store import entry
from raycompile.store.files import Bucket, DeniedError, File, Folder
from raycompile.system.redaction import redact

log = logging.getLogger(__name__)

_ENTRIES = f"v{entry.FORMAT}"
_PATH = re.compile(rf"{_ENTRIES}/({'|'.join(KINDS)})/([0-9a-f]{{2}})/(\2[0-9a-f]{{62}})")
_ABANDONED_S = 3600.0
_PRUNES_PER_CAP = 20  # On average, pruning runs once for each 5% of the size cap that is written.

DEFAULT_CAP = 10**10

# The file CAP holds the bytes that someone chose. Until someone has, it holds one of these words.
_CAP_IS_DEFAULT = b"default"
_CAP_IS_NONE = b"none"

# Listing a bucket is slow and is charged for. So a write prunes only its own share of the keys.
_MOST_SHARES = 16
_LEAST_SHARE_BYTES = 2**28


class StoreError(RaycompileError):
    """A store or an export cannot be used."""


def default_location() -> str:
    import platformdirs  # A head node that lacks it loses only the default store.

    return str(platformdirs.user_cache_path("raycompile") / "store")


def describe_cap(cap: int | None) -> str:
    if cap is None:
        return f"not recorded yet ({DEFAULT_CAP / 1e9:g} GB, or none if the store is larger than that)"
    return "none" if cap >= NO_CAP else f"{cap / 1e9:g} GB"


def path_of(name: Name) -> str:
    path = f"{_ENTRIES}/{name.kind}/{name.key[:2]}/{name.key}"
    if name_at(path) is None:
        raise StoreError(f"{name} is not the name of an entry")
    return path


def name_at(path: str) -> Name | None:
    match = _PATH.fullmatch(path)
    return Name(match[1], match[3]) if match else None


def check_format(text: bytes, what: str) -> None:
    if not text.strip().isdigit():
        raise StoreError(f"{what} has a FORMAT file that is not raycompile's. It was left as it is.")
    if int(text) > entry.FORMAT:
        raise StoreError(
            f"{what} has format {int(text)}, and this release of raycompile knows only {entry.FORMAT}. "
            "It was left as it is. Upgrade raycompile, or name another store."
        )


class Store:
    """Reads, writes and prunes the entries at one location."""

    def __init__(self, location: str = "") -> None:
        is_url = "://" in location
        self.location = redact(location) if is_url else os.path.expanduser(location or default_location())
        """The store's location, for messages. A URL's secrets are hidden."""

        self._files = Bucket(location) if is_url else Folder(self.location)
        self._is_marked = bool(text := self._files.read("FORMAT"))
        if text:
            check_format(text, f"The store at {self.location}")
        else:
            self._files.check_exists()

    def check_is_there(self) -> None:
        """A compile takes a missing store for an empty one. A command must not pass over a mistyped name."""
        if not self._is_marked:
            raise StoreError(f"There is no store at {self.location}. Nothing has been written there.")

    def _read(self, path: str) -> bytes | None:
        try:
            return self._files.read(path)
        except DeniedError:
            # S3 answers so for a missing file if we may not list the bucket. FORMAT showed that we may read.
            if self._is_marked:
                return None
            raise

    def _write(self, path: str, data: bytes) -> None:
        if not self._is_marked:
            self._files.write("FORMAT", f"{entry.FORMAT}\n".encode())
            self._is_marked = True
        self._files.write(path, data)

    def cap(self, asked: int | None = None, may_write: bool = False) -> int | None:
        """The bytes that the store may hold, or None if no cap is recorded yet.

        ``asked`` is a client's own setting. That becomes the cap unless someone has chosen a larger one.
        """
        text = (self._read("CAP") or b"").strip()
        chosen = int(text) if text.isdigit() else None
        if asked is not None and (chosen is None or asked > chosen):
            if may_write:
                self.set_cap(asked)
            return asked
        if chosen is not None or not text:
            return chosen
        return DEFAULT_CAP if text == _CAP_IS_DEFAULT else NO_CAP  # A damaged file must cost no entry.

    def set_cap(self, max_bytes: int) -> None:
        self._write("CAP", f"{max_bytes}\n".encode())

    def settle_cap(self) -> int:
        """The cap, after recording one if there is none. That can list the whole store.

        A store that is past the default was filled under a larger cap, which is unknown. So it gets none.
        """
        if (cap := self.cap()) is not None:
            return cap
        is_past = any(
            it > DEFAULT_CAP for it in itertools.accumulate(file.size for _, file in self.entries())
        )
        if (cap := self.cap()) is not None:  # Someone has chosen one meanwhile.
            return cap
        self._write("CAP", (_CAP_IS_NONE if is_past else _CAP_IS_DEFAULT) + b"\n")
        return NO_CAP if is_past else DEFAULT_CAP

    def get(self, name: Name, may_write: bool = True) -> bytes | None:
        """The entry's value, or None if it is missing or damaged. The next ``put`` repairs damage."""
        if (data := self._read(path := path_of(name))) is None:
            return None
        try:
            value = entry.decode(name, data)
        except entry.DamagedError as error:
            log.debug("%s", error)
            return None
        if may_write:
            self._files.touch(path)
        return value

    def put(self, name: Name, value: bytes, max_bytes: int) -> bool:
        """Returns whether it is time to prune.

        That is left to chance, in proportion to size, since no process sees all that is written.
        """
        if len(value) > entry.MAX_BYTES or len(data := entry.encode(name, value)) > max_bytes:
            return False
        self.write_encoded(name, data)
        # Each share then overshoots by a tenth at most, on average.
        often = math.sqrt(self._shares(max_bytes))
        return random.SystemRandom().random() * max_bytes < len(data) * _PRUNES_PER_CAP * often

    def write_encoded(self, name: Name, data: bytes) -> None:
        self._write(path_of(name), data)

    def read_encoded(self, name: Name) -> bytes | None:
        return self._read(path_of(name))

    def remove(self, name: Name) -> None:
        self._files.remove(path_of(name))

    def entries(self, kinds: Sequence[str] = KINDS) -> Iterator[tuple[Name, File]]:
        for kind in kinds:
            for file in self._files.walk(f"{_ENTRIES}/{kind}"):
                if name := name_at(file.path):
                    yield name, file

    def sizes(self) -> dict[str, dict[str, int]]:
        files = {kind: [file.size for _, file in self.entries([kind])] for kind in KINDS}
        return {kind: {"entries": len(sizes), "bytes": sum(sizes)} for kind, sizes in files.items()}

    def prune(self, max_bytes: int) -> int:
        """Remove the least recently used entries, and abandoned partial files. Returns how many entries."""
        return self._prune(self._files.walk(_ENTRIES), max_bytes)

    def prune_near(self, name: Name, max_bytes: int) -> int:
        """The same, after a write, for the share of the keys that ``name`` is in."""
        if (shares := self._shares(max_bytes)) == 1:
            return self.prune(max_bytes)
        prefixes = range(int(name.key[:2], 16) % shares, 256, shares)
        folders = (f"{_ENTRIES}/{kind}/{prefix:02x}" for kind in KINDS for prefix in prefixes)
        return self._prune(
            (file for it in folders for file in self._files.walk(it)), max_bytes * len(prefixes) // 256
        )

    def _shares(self, max_bytes: int) -> int:
        return (
            max(1, min(_MOST_SHARES, max_bytes // _LEAST_SHARE_BYTES))
            if isinstance(self._files, Bucket)
            else 1
        )

    def _prune(self, files: Iterator[File], max_bytes: int) -> int:
        total = removed = 0
        for file in sorted(files, key=lambda file: -file.used_at):
            if name_at(file.path):
                if (total := total + file.size) > max_bytes:
                    self._files.remove(file.path)
                    removed += 1
            elif "/partial." in file.path and time.time() - file.used_at > _ABANDONED_S:
                self._files.remove(file.path)
        return removed
