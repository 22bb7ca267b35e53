"""Precompiled headers, made once a node. At 150 MB each they are too large to ship."""

import contextlib
import hashlib
import logging
import subprocess
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from raycompile.system.processes import own_folder

log = logging.getLogger(__name__)

MAX_BYTES = 2 * 2**30
_LOCK_WAIT_S = 60.0  # The builder that holds the lock may be frozen.


def precompiled(header: str, command: Sequence[str], toolchain_key: str, temp: Path) -> str:
    """What to give ``-include`` for ``header``. Where it cannot be precompiled, the build is only slower."""
    try:
        folder = own_folder(temp, "raycompile-headers")
        name = hashlib.sha256(repr((header, command, toolchain_key)).encode()).hexdigest()[:32]
        source, compiled = folder / f"{name}.h", folder / f"{name}.h.gch"
        with FileLock(folder / f"{name}.lock", timeout=_LOCK_WAIT_S):
            if not compiled.exists():
                source.write_text(f"#include <{header}>\n")
                partial = folder / f"{name}.partial"
                subprocess.run(
                    [*command, "-c", "-x", "c++-header", source, "-o", partial],
                    check=True,
                    capture_output=True,
                )
                partial.replace(compiled)
                evict(folder, MAX_BYTES)
            compiled.touch()
        return str(source)
    except (OSError, subprocess.CalledProcessError):
        log.debug("cannot precompile %s", header, exc_info=True)
        return header


def evict(folder: Path, max_bytes: int) -> None:
    """Remove the least recently used headers. A build that loses its own uses the plain one beside it."""
    with contextlib.suppress(FileNotFoundError):
        files = [(file.stat(), file) for file in folder.glob("*.gch")]
        total = 0
        for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime):
            total += status.st_size
            if total > max_bytes:
                file.unlink()
