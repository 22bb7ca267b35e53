"""This process's place in a job of torchrun, Slurm or MPI, and its share of the host's cores and memory."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

SPARE_FROM_CORES = 4
"""A host with fewer is busy enough with the user's process and its kernels."""

CGROUP = Path("/sys/fs/cgroup")
PROC = Path("/proc")

_LAUNCHED_HERE = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
_UNREADABLE = OSError, ValueError, KeyError  # Where there is no limit, its file is missing or holds a word.


def _number(*names: str) -> int | None:
    values = (os.environ.get(name, "").strip() for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def rank() -> int:
    return _number("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK") or 0


def ranks_here() -> int:
    """How many ranks of this job run on this host, this one included."""
    return max(_number(*_LAUNCHED_HERE) or 1, _slurm_tasks_here())


def _slurm_tasks_here() -> int:
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # Such as "8(x2),4".
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))] or [1]
    return max(1, by_node[min(_number("SLURM_NODEID") or 0, len(by_node) - 1)])


def has_several_nodes() -> bool:
    ranks = _number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")
    here = _number(*_LAUNCHED_HERE)
    if ranks is not None and here is not None:
        return ranks > here
    return (_number("SLURM_STEP_NUM_NODES") or 1) > 1


def has_other_ranks() -> bool:
    return ranks_here() > 1 or has_several_nodes()


def cores_per_rank() -> float:
    """This rank's share of the cores, within the container's CPU quota. It can be less than one."""
    allowed = len(os.sched_getaffinity(0))
    # Slurm may bind each task to cores of its own, which are not to be divided again, or all to the step's.
    own = allowed / (_number(*_LAUNCHED_HERE) or 1)
    shared = min([max(_number("SLURM_CPUS_ON_NODE") or os.cpu_count() or 0, allowed), *_cpu_quotas()])
    return min(own, shared / ranks_here())


def spare_bytes_per_rank() -> float:
    """This rank's share of the memory that is left. Cached files give way, so they count as spare."""
    return min(_spare_bytes(), default=math.inf) / ranks_here()


def _cpu_quotas() -> Iterator[float]:
    for group in _cgroups(""):
        with contextlib.suppress(*_UNREADABLE):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            yield quota / period
    for group in _cgroups("cpu"):
        with contextlib.suppress(*_UNREADABLE):
            if (quota := int((group / "cpu.cfs_quota_us").read_text())) > 0:
                yield quota / int((group / "cpu.cfs_period_us").read_text())


def _spare_bytes() -> Iterator[int]:
    """What is left on the host, and under each limit on this process."""
    with contextlib.suppress(*_UNREADABLE):
        yield _table(PROC / "meminfo")["MemAvailable:"] * 1024
    for controller, limit_file, uses in (
        ("", "memory.max", ("anon", "shmem")),
        ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
    ):
        for group in _cgroups(controller):
            with contextlib.suppress(*_UNREADABLE):
                limit, used = int((group / limit_file).read_text()), _table(group / "memory.stat")
                yield limit - sum(used.get(use, 0) for use in uses)


def _table(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_unit in map(str.split, file.read_text().splitlines())}


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it. Version 2 has the controller ``""``."""
    own = Path()
    with contextlib.suppress(*_UNREADABLE):
        for line in (PROC / "self" / "cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
    return [CGROUP / controller / group for group in (own, *own.parents)]


def has_spare_cores() -> bool:
    return cores_per_rank() * ranks_here() >= SPARE_FROM_CORES


def has_few_cores() -> bool:
    """For a lone process: whether Ray's start would take more from a small compile than actors give back."""
    return not has_other_ranks() and cores_per_rank() < 2 * SPARE_FROM_CORES


def job_identity() -> str:
    """The same for all ranks of a job, and empty for a lone process. A later job may have it again."""
    if (_number("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS") or 1) == 1:
        return ""
    names = (
        "TORCHELASTIC_RUN_ID",
        "MASTER_ADDR",
        "MASTER_PORT",
        "SLURM_JOB_ID",
        "SLURM_STEP_ID",
        "PMIX_NAMESPACE",
    )
    return " ".join(filter(None, map(os.environ.get, (*names, "WORLD_SIZE"))))
