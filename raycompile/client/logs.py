"""Log files for the output of sidecars, which includes Ray's messages to its driver."""

import contextlib
import os
import tempfile
import time
from pathlib import Path
from typing import IO

from raycompile.system.processes import own_folder

_KEPT = 100


def new() -> IO[bytes] | None:
    """Open a new log file and remove the oldest ones. None if the log folder cannot be used."""
    try:
        folder = own_folder(Path(tempfile.gettempdir()), "raycompile-logs")
        for old in sorted(folder.iterdir())[: 1 - _KEPT]:
            with contextlib.suppress(FileNotFoundError):
                old.unlink()
        return (folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log").open("ab+", buffering=0)
    except OSError:
        return None
