"""Build real kernels on three local nodes, while a random part of the cluster is killed every few seconds."""

import random
import signal
import threading
import time
from collections import Counter

import click

import raycompile
from benchmarks.many_kernels import build_all
from tests.support.cluster import LocalCluster, send

_VICTIMS = {
    "builder": "raycompile.workers.main",
    "actor": "ray::CompileActor",
    "coordinator": "ray::Coordinator",
}


def _kill_things(cluster, every_s, chance, kills, stop):
    nodes = [cluster.add_node(1), cluster.add_node(1)]
    while not stop.wait(chance.uniform(0.5, 1.5) * every_s):
        kind = chance.choice([*_VICTIMS, "node"])
        if kind == "node":
            nodes.pop(chance.randrange(2)).kill()
            nodes.append(cluster.add_node(1))
            kills[kind] += 1
        elif processes := cluster.processes(_VICTIMS[kind]):
            send([chance.choice(processes)], signal.SIGKILL)
            kills[kind] += 1


@click.command(help=__doc__)
@click.option("--kernels", default=2000, show_default=True)
@click.option("--every", "every_s", default=5.0, show_default=True, help="Mean seconds between kills.")
@click.option("--seed", default=0, show_default=True)
def main(kernels, every_s, seed):
    kills, stop, start = Counter(), threading.Event(), time.monotonic()
    with LocalCluster(1) as cluster:
        killer = threading.Thread(
            target=_kill_things, args=(cluster, every_s, random.Random(seed), kills, stop)
        )
        killer.start()
        try:
            right = sum(build_all(cluster, kernels))
        finally:
            stop.set()
            killer.join()
    stats = raycompile.stats()
    click.echo(f"{right} of {kernels} kernels are right, after {time.monotonic() - start:.0f} s")
    click.echo(
        f"Killed: {dict(kills)}. Jobs sent again: {stats.retries}. Built locally: {stats.compiled_local}"
    )
    raise SystemExit(right != kernels)


if __name__ == "__main__":
    main()
