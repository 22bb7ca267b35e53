"""Build many distinct Triton kernels, and follow the private memory (USS) of each worker.

A worker is an actor with all that it started.
"""

import contextlib
import threading
import time

import click
import psutil

from benchmarks.many_kernels import build_all
from tests.support.cluster import CORES, LocalCluster, named


def _has_its_own_memory(process):
    """Between vfork and exec, a child shows all its parent's pages as its own."""
    return process.cmdline() != psutil.Process(process.ppid()).cmdline()


def _watch(cluster, sizes, builders, stop):
    while not stop.wait(1):
        for actor in cluster.processes("ray::CompileActor"):
            with contextlib.suppress(psutil.Error):
                parts = [actor, *filter(_has_its_own_memory, actor.children(recursive=True))]
                shares = [(part.name(), round(part.memory_full_info().uss / 1e6)) for part in parts]
                sizes.append((sum(size for _, size in shares), shares))
                builders.update(named(parts, "raycompile.workers.serve"))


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
        click.echo("{}: the largest worker had {} MB, as {}".format(name, *max(part)))


if __name__ == "__main__":
    main()
