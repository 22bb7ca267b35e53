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


def _watch(cluster, sizes, builders, stop):
    while not stop.wait(1):
        for actor in cluster.processes("ray::CompileActor"):
            with contextlib.suppress(psutil.Error):
                parts = [actor, *actor.children(recursive=True)]
                sizes.append(sum(part.memory_full_info().uss for part in parts) / 1e6)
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
    peaks = [max(part) for part in (sizes, sizes[:tenth], sizes[-tenth:])]
    click.echo("Largest worker: {:.0f} MB. In the first tenth: {:.0f}. In the last: {:.0f}".format(*peaks))


if __name__ == "__main__":
    main()
