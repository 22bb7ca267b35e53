"""Digests of a toolchain's files, cheap enough for every process to take.

A program or shared library is known by its size and its build ID, which the linker derived from its
content. Any other file is read.
"""

import contextlib
import fcntl
import hashlib
import os
import stat
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from raycompile.system import elf
from raycompile.system.processes import own_folder

MAX_FILES = 100_000

# The digest of a folder that is larger than this is kept on disk, for this machine's later processes.
_SMALL_FILES = 1000
_SMALL_BYTES = 8 * 2**20

_LONGEST_WAIT_S = 3.0
_POLL_S = 0.02

_Files = list[tuple[str, os.stat_result]]


class TooManyFilesError(Exception):
    """A folder has too many files to digest."""


def of_file(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        if build_id := elf.build_id(file):
            return f"{build_id.hex()} {os.fstat(file.fileno()).st_size}"
        digest = hashlib.sha256()
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def of_folder(root: str, suffixes: tuple[str, ...] = ("",)) -> str:
    """A digest of the names and contents of the files below ``root`` that end in one of ``suffixes``."""
    files = _files_below(root, suffixes)
    if len(files) <= _SMALL_FILES and sum(status.st_size for _, status in files) <= _SMALL_BYTES:
        return _read_all(root, files)
    return _kept_on_disk(Path(tempfile.gettempdir()), (root, suffixes), files, lambda: _read_all(root, files))


def once_a_machine(temp: Path, root: str, suffixes: tuple[str, ...], digest: Callable[[], str]) -> str:
    """What ``digest`` makes of such files. Later processes find that in ``temp``, until a file changes."""
    return _kept_on_disk(temp, (root, suffixes, digest.__name__), _files_below(root, suffixes), digest)


def _kept_on_disk(temp: Path, subject: object, files: _Files, digest: Callable[[], str]) -> str:
    # Every change to a file moves its ctime, which no program can set back.
    stamp = short([(name, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for name, it in files])
    with contextlib.ExitStack() as stack:
        try:
            saved = own_folder(temp, "raycompile-digests") / short(subject)
            lock = stack.enter_context(saved.open("a"))
        except OSError:
            return digest()
        _wait_for_turn(lock)
        with contextlib.suppress(OSError, ValueError):
            saved_stamp, found, _end = saved.read_text().split()
            if saved_stamp == stamp:
                return found
        found = digest()
        with contextlib.suppress(OSError):
            saved.write_text(f"{stamp} {found} end")  # The last word shows that the file is whole.
        return found


def _wait_for_turn(lock: IO[str]) -> None:
    """A node's workers start at the same moment, and only one is to read the files. It may be stuck."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    with contextlib.suppress(OSError):  # Some file systems have no locks.
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(_POLL_S)


def short(value: object) -> str:
    """A digest of a plain value, of a length that fits into a message."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _read_all(root: str, files: _Files) -> str:
    def content(name: str) -> str:
        try:
            return of_file(root + name)
        except PermissionError:  # The compiler cannot read it either.
            return "unreadable"

    return short([(name, content(name)) for name, _ in files])


def _files_below(root: str, suffixes: tuple[str, ...]) -> _Files:
    """List the files. Symbolic links are followed, as a compiler would, unless they form a loop."""
    files: _Files = []

    def add(folder: str, parents: frozenset[tuple[int, int]]) -> None:
        for name in sorted(os.listdir(root + folder)):
            with contextlib.suppress(OSError):  # A link that leads nowhere, or a closed folder.
                status = os.stat(root + (path := f"{folder}/{name}"))
                identity = status.st_dev, status.st_ino
                if stat.S_ISREG(status.st_mode) and name.endswith(suffixes):
                    files.append((path, status))
                elif stat.S_ISDIR(status.st_mode) and name != "__pycache__" and identity not in parents:
                    add(path, parents | {identity})
            if len(files) > MAX_FILES:
                raise TooManyFilesError(f"{root} holds more than {MAX_FILES:,} files, too many to compare")

    top = os.stat(root)
    add("", frozenset({(top.st_dev, top.st_ino)}))
    return files
