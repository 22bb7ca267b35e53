"""Build many distinct Triton kernels, and follow the private memory of each worker.

A worker is an actor with all that it started. Private memory is the pages that it has written and shares with
nobody. USS adds the pages of libraries, whenever no other process happens to have them mapped.
"""

import contextlib
import re
import threading
import time
from pathlib import Path

import click
import psutil

from benchmarks.many_kernels import build_all
from tests.support.cluster import CORES, LocalCluster, named

_FIELDS = ("Private_Dirty", "Private_Clean")


def _megabytes(process, field):
    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return sum(int(size) for size in re.findall(rf"{field}: +(\d+) kB", text)) * 1024 / 1e6


def _has_its_own_memory(process):
    """Between vfork and exec, a child shows all its parent's pages as its own."""
    return process.cmdline() != psutil.Process(process.ppid()).cmdline()


def _watch(cluster, sizes, builders, stop):
    while not stop.wait(1):
        for actor in cluster.processes("ray::CompileActor"):
            with contextlib.suppress(psutil.Error, OSError):
                parts = [actor, *filter(_has_its_own_memory, actor.children(recursive=True))]
                sizes.append([sum(_megabytes(part, field) for part in parts) for field in _FIELDS])
                builders.update(named(parts, "raycompile.workers.main"))


@click.command(help=__doc__)
@click.option("--kernels", default=15_000, show_default=True)
def main(kernels):
    sizes, builders, stop, start = [], set(), threading.Event(), time.monotonic()
    with LocalCluster(CORES) as cluster:
        threading.Thread(target=_watch, args=(cluster, sizes, builders, stop), daemon=True).start()
        right = sum(build_all(cluster, kernels))
        stop.set()
    click.echo(
        f"{right} of {kernels} kernels in {time.monotonic() - start:.0f} s, by {len(builders)} builders"
    )
    tenth = len(sizes) // 10
    for name, part in {"Overall": sizes, "First tenth": sizes[:tenth], "Last tenth": sizes[-tenth:]}.items():
        click.echo(f"{name}: at most {max(part)[0]:.0f} MB private, and {max(map(sum, part)):.0f} MB of USS")


if __name__ == "__main__":
    main()
