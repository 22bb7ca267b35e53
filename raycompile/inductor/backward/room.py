"""Whether this machine, or the container on it, can spare a helper."""

import contextlib
import math
import os
from pathlib import Path

from raycompile.report import launch

FEWEST_CORES = 4  # For each rank. On fewer, the helper would hold up the builds.
_LEAST_BYTES = 2**30

CGROUP = Path("/sys/fs/cgroup")


def has_room() -> bool:
    ranks = launch.ranks_here()
    return _cores() >= FEWEST_CORES * ranks and _spare_bytes() >= _LEAST_BYTES * ranks


def _cores() -> float:
    cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # Without a limit, the quota is a word.
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        return min(cores, quota / period)
    return cores


def _spare_bytes() -> float:
    """A container that runs out may be killed as a whole. Cached files give way, so they count as spare."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        used = dict(map(str.split, (CGROUP / "memory.stat").read_text().splitlines()))
        return int((CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"])
    return math.inf
