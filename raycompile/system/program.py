"""Which program this process is a part of. A launcher, its ranks and their workers all come to the same."""

import contextlib
import itertools
import os
import sys
from pathlib import Path

from raycompile.system.rendezvous import Rendezvous


def is_worker() -> bool:
    """Whether ``multiprocessing`` has started this interpreter, as it does a data loader's workers."""
    return any(it.startswith("from multiprocessing.") for it in sys.orig_argv)


def name() -> str:
    """The last script or module on the command line, as in ``torchrun train.py``, or else the whole line."""
    words = sys.orig_argv
    if is_worker():
        with contextlib.suppress(OSError):
            words = os.fsdecode(Path(f"/proc/{os.getppid()}/cmdline").read_bytes()).split("\0")[:-1]
    named = [it for before, it in itertools.pairwise(words) if it.endswith(".py") or before == "-m"]
    return os.path.basename(named[-1]) if named else " ".join(words[1:])


def head_start() -> Rendezvous:
    """Where the process that gets the cluster ready for this program listens."""
    return Rendezvous(("head start", name()))
