"""The two places where a store's files can be. Neither needs a lock: a file appears whole, or not at all."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from raycompile.errors import RaycompileError
from raycompile.system.redaction import redact_message

# fsspec's clients for SFTP, FTP and the like have one connection, which threads cannot share.
_ONE_AT_A_TIME = threading.RLock()


class ServiceError(RaycompileError):
    """An error of fsspec or of the service behind it, without the secrets of the store's URL."""


class DeniedError(ServiceError):
    """The service refused a request."""


class File(NamedTuple):
    path: str
    size: int
    used_at: float


class Folder:
    """A store's files on this machine's file system."""

    def __init__(self, root: str) -> None:
        self._root = Path(root)

    def check_exists(self) -> None:
        """A missing folder is an empty store: the first write makes it."""

    def read(self, path: str) -> bytes | None:
        try:
            return (self._root / path).read_bytes()
        except FileNotFoundError:
            return None

    def write(self, path: str, data: bytes) -> None:
        target = self._root / path
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        for folder in reversed(Path(path).parents):
            (self._root / folder).mkdir(0o700, exist_ok=True)
        descriptor, partial = tempfile.mkstemp(prefix="partial.", dir=target.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.replace(partial, target)
        except BaseException:
            Path(partial).unlink(missing_ok=True)
            raise

    def touch(self, path: str) -> None:
        """Mark the file as recently used."""
        with contextlib.suppress(OSError):  # Evicted just now, or on a read-only mount.
            os.utime(self._root / path)

    def remove(self, path: str) -> None:
        (self._root / path).unlink(missing_ok=True)

    def walk(self, path: str) -> Iterator[File]:
        for folder, _, names in os.walk(self._root / path):
            inside = os.path.relpath(folder, self._root)
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(os.path.join(folder, name))
                    yield File(f"{inside}/{name}", status.st_size, status.st_mtime)


class Bucket:
    """A store's files at any URL that fsspec can open. Access control is up to the service."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._lock: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        with self._using():
            import fsspec

            # No options: some services, such as SFTP, fail on those that they do not know.
            self._system, root = fsspec.url_to_fs(url)
            if not self._system.async_impl:
                self._lock = _ONE_AT_A_TIME
            self._forget_listings()
        self._root = root.rstrip("/")

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except ServiceError:
            raise
        except Exception as error:  # Each service has errors of its own, and many quote the URL.
            kind = DeniedError if isinstance(error, PermissionError) else ServiceError
            raise kind(redact_message(f"{type(error).__name__}: {error}", self._url)) from None

    def _forget_listings(self) -> None:
        """fsspec answers from the listings that it has seen, which lack what other processes wrote since."""
        with self._lock:
            self._system.invalidate_cache()

    def check_exists(self) -> None:
        """Raise if the URL names a bucket that does not exist. Making a folder there would create it."""
        if not (bucket := self._root.partition("/")[0]) or bucket.endswith(":"):
            return  # The service has paths from "/", or whole URLs.
        with self._using(), contextlib.suppress(PermissionError):  # We may have rights only inside it.
            try:
                self._system.info(bucket)
            except FileNotFoundError:
                message = f"there is no bucket {bucket!r}. Correct the store's URL, or create the bucket"
                raise ServiceError(redact_message(message, self._url)) from None

    def read(self, path: str) -> bytes | None:
        with self._using(), contextlib.suppress(FileNotFoundError):
            return bytes(self._system.cat_file(f"{self._root}/{path}"))
        return None

    def write(self, path: str, data: bytes) -> None:
        with self._using():
            try:
                self._system.pipe_file(target := f"{self._root}/{path}", data)
            except FileNotFoundError:  # This service has real folders, or the bucket is missing.
                self.check_exists()
                self._system.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._system.pipe_file(target, data)

    def touch(self, path: str) -> None:
        """A hit is to cost only a read, so here a file counts as used when it was written."""

    def remove(self, path: str) -> None:
        with self._using(), contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{path}")

    def walk(self, path: str) -> Iterator[File]:
        files = []
        with self._using():
            self._forget_listings()
            for name, info in self._system.find(f"{self._root}/{path}", detail=True).items():
                when = info.get("LastModified") or info.get("mtime") or self._system.modified(name)
                seconds = when if isinstance(when, (int, float)) else when.timestamp()
                files.append(File(name.removeprefix(f"{self._root}/"), info["size"], seconds))
            self._forget_listings()
        return iter(files)
