"""Digests of a toolchain's files, cheap enough for every process to take.

A program or shared library is known by its size and its build ID, which the linker derived from its
content. Any other file is read.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from raycompile.system import elf
from raycompile.system.processes import own_folder

MAX_FILES = 100_000

# The digest of a folder that is larger than this is kept on disk, for this machine's later processes.
_SMALL_FILES = 1000
_SMALL_BYTES = 8 * 2**20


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
    # Every change to a file moves its ctime, which no program can set back.
    stamps = [(name, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns) for name, it in files]
    try:
        saved = own_folder(Path(tempfile.gettempdir()), "raycompile-digests") / short((root, suffixes))
    except OSError:
        return _read_all(root, files)
    stamp = short(stamps)
    with contextlib.suppress(OSError, ValueError):
        saved_stamp, digest, _end = saved.read_text().split()
        if saved_stamp == stamp:
            return digest
    digest = _read_all(root, files)
    with contextlib.suppress(OSError):
        saved.write_text(f"{stamp} {digest} end")  # The last word shows that the file is whole.
    return digest


def short(value: object) -> str:
    """A digest of a plain value, of a length that fits into a message."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _read_all(root: str, files: list[tuple[str, os.stat_result]]) -> str:
    def content(name: str) -> str:
        try:
            return of_file(root + name)
        except PermissionError:  # The compiler cannot read it either.
            return "unreadable"

    return short([(name, content(name)) for name, _ in files])


def _files_below(root: str, suffixes: tuple[str, ...]) -> list[tuple[str, os.stat_result]]:
    """List the files. Symbolic links are followed, as a compiler would, unless they form a loop."""
    files: list[tuple[str, os.stat_result]] = []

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
