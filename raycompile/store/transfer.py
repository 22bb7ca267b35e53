"""A store in one file: a tar archive of ``FORMAT`` and the entries, as they lie in a store."""

import io
import os
import tarfile
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path

from raycompile.jobs.store_spec import Name
from raycompile.store import entry
from raycompile.store.store import Store, StoreError, check_format, name_at, path_of

_END = "END"
"""The last member. It holds the number of entries, since a tar file that is cut short can look whole."""


def sound_entries(
    store: Store, damaged: list[Name], only: Container[Name] | None = None
) -> Iterator[tuple[Name, bytes]]:
    """Yield the undamaged entries, still encoded, and add the others' names to ``damaged``."""
    for name, _ in store.entries():
        if (only is None or name in only) and (data := store.read_encoded(name)) is not None:
            try:
                entry.decode(name, data)
            except entry.DamagedError:
                damaged.append(name)
            else:
                yield name, data


def export(store: Store, file: Path, damaged: list[Name], only: Container[Name] | None = None) -> int:
    def add(path: str, data: bytes) -> None:
        member = tarfile.TarInfo(path)
        member.size, member.mode = len(data), 0o600
        archive.addfile(member, io.BytesIO(data))

    count = 0
    with tempfile.TemporaryDirectory(dir=file.absolute().parent) as folder:
        partial = Path(folder, "partial")
        partial.touch(0o600)
        with tarfile.open(partial, "w") as archive:
            add("FORMAT", f"{entry.FORMAT}\n".encode())
            for name, data in sound_entries(store, damaged, only):
                add(path_of(name), data)
                count += 1
            add(_END, f"{count}\n".encode())
        os.replace(partial, file)
    return count


def import_into(store: Store, file: Path) -> int:
    """Add an export's entries to the store, after checking the whole file. Returns their number."""
    count = sum(1 for _ in _checked(file))
    for name, data in _checked(file):
        store.write_encoded(name, data)
    return count


def _checked(file: Path) -> Iterator[tuple[Name, bytes]]:
    try:
        members = _members(file)
        path, data = next(members, ("", b""))
        if path != "FORMAT":
            raise StoreError(f"{file} is not an export of a raycompile store.")
        check_format(data, str(file))
        for count, (path, data) in enumerate(members):
            if path == _END and data == f"{count}\n".encode():
                return
            if (name := name_at(path)) is None:
                raise StoreError(f"{file} holds {path!r}, which is not an entry. Nothing was imported.")
            entry.decode(name, data)
            yield name, data
        raise EOFError("it is cut short")
    except (tarfile.TarError, EOFError, entry.DamagedError) as error:
        raise StoreError(f"{file} is damaged, or is not an export: {error}. Nothing was imported.") from None


def _members(file: Path) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(file) as archive:
        for member in archive:
            content = (
                archive.extractfile(member) if member.isfile() and member.size <= entry.MAX_BYTES else None
            )
            if content is None:
                raise StoreError(f"{file} holds {member.name!r}, which is not a plain file of at most 1 GiB.")
            yield member.name, content.read()
