"""A job's files: packed by the worker, and put where the asker's Triton or Inductor will look."""

import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


class ArchiveError(Exception):
    """The archive is damaged, or holds what no build produces."""


@dataclass(frozen=True)
class Destination:
    """Where a job's files are installed on the machine that asked for it."""

    folder: str

    names: tuple[tuple[str, str], ...] = ()
    """Pairs of a name in the archive and a local name. The last file marks the build as complete."""

    triton_index: str | None = None
    """If set, the folder is one entry of Triton's cache. It gets all the files, and this index of them."""

    inductor_lock: str | None = None
    """The file that Inductor locks while it builds this library."""

    @property
    def lock(self) -> str:
        """The file that a process locks while it builds these files. Triton has none of its own."""
        cache, entry = os.path.split(self.folder)
        return self.inductor_lock or os.path.join(cache, "raycompile-locks", f"{entry}.lock")


def pack(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def with_cost(data: bytes, seconds: float) -> bytes:
    """For the store. The seconds that the job took are the archive's comment."""
    with zipfile.ZipFile(buffer := io.BytesIO(data), "a") as archive:
        archive.comment = f"{seconds:.3f}".encode()
    return buffer.getvalue()


def cost(data: bytes) -> float:
    """Of an archive that is whole. It is 0 if it was stored without one."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return float(archive.comment or 0)


def unpack(data: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            files = {name: archive.read(name) for name in archive.namelist()}
    except Exception as error:  # zipfile has no one error for damage.
        raise ArchiveError(f"the result is damaged: {error}") from error
    for name in files:
        if name in ("", ".", "..") or "/" in name:
            raise ArchiveError(f"the result holds a file named {name!r}, which is not a plain name")
    return files


def is_installed(destination: Destination) -> bool:
    folder = Path(destination.folder)
    if destination.triton_index is None:
        paths = [folder / local for _, local in destination.names]
    else:
        try:
            paths = list(json.loads((folder / destination.triton_index).read_text())["child_paths"].values())
        except (OSError, ValueError, KeyError):
            return False
    return bool(paths) and all(map(os.path.exists, paths))


def install(data: bytes, destination: Destination) -> None:
    """Publish the files. A reader sees all of them, each whole, or no build at all."""
    folder = Path(destination.folder)
    files = unpack(data)
    if destination.triton_index is not None:
        paths = {name: str(folder / name) for name in files}
        files[destination.triton_index] = json.dumps({"child_paths": paths}).encode()
    elif missing := [name for name, _ in destination.names if name not in files]:
        raise ArchiveError(f"the result lacks {missing[0]}")
    else:
        files = {local: files[name] for name, local in destination.names}

    folder.mkdir(parents=True, exist_ok=True)
    staging = Path(tempfile.mkdtemp(prefix="tmp.raycompile.", dir=folder.parent))
    try:
        for name, content in files.items():
            (staging / name).write_bytes(content)
        if destination.triton_index is not None and _replace_if_empty(folder, staging):
            return
        # Another rank that shares this cache may have been first. Never mix its files with ours.
        if all((folder / name).exists() for name in files):
            return
        for name in files:
            os.replace(staging / name, folder / name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _replace_if_empty(folder: Path, staging: Path) -> bool:
    try:
        shutil.copymode(folder, staging)
        staging.rename(folder)
    except OSError:
        return False
    return True
