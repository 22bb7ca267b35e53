"""Estimates a cold start on a cluster with more cores. Only the builds are simulated.

A real cold start records how long each build takes. In the later runs the driver, the GPU and the tuning
are real, and each build waits its turn on a simulated core, sleeps that long, and comes from the store.
"""

import json
import os
import shutil
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import click

from benchmarks.cold_start import SIDES, cold_environment, first_step
from raycompile.client import accounting
from raycompile.client.sidecar_process import SidecarProcess
from raycompile.jobs.protocol import Cancel, Promote, Submit


def _simulate(cores, seconds):
    """A build that was never recorded is really built, while it holds a core for the mean time."""
    send, changed, waiting = SidecarProcess.send, threading.Condition(), {}

    def hold(link, request):
        with changed:
            if isinstance(request, Submit):
                waiting[request.ticket] = [request.priority, request.ticket, link, request]
                changed.notify()
            elif isinstance(request, Promote) and request.ticket in waiting:
                waiting[request.ticket][0] = request.priority
            elif not (isinstance(request, Cancel) and waiting.pop(request.ticket, None)):
                send(link, request)

    def work():
        while True:
            with changed:
                changed.wait_for(lambda: waiting)
                _, _, link, ask = waiting.pop(min(waiting.values())[1])
            time.sleep(seconds.get(ask.job.key, 0))
            send(link, ask)
            if ask.job.key not in seconds:
                time.sleep(statistics.mean(seconds.values()))

    SidecarProcess.send = hold
    for _ in range(cores):
        threading.Thread(target=work, daemon=True).start()


def _one_run(workload, backend):
    from benchmarks.first_step import measure

    recording = Path(os.environ["BUILD_TIMES"])
    seconds, count = json.loads(recording.read_text()), accounting.built_by_cluster

    def record(ticket, finished):
        seconds.setdefault(ticket.request.job.key, finished.outcome.seconds)
        count(ticket, finished)

    accounting.built_by_cluster = record
    if cores := int(os.environ["SIMULATED_CORES"]):
        _simulate(cores, dict(seconds))
    print(json.dumps(measure(workload, backend)))
    recording.write_text(json.dumps(seconds))


@click.command(help=__doc__)
@click.argument("workload")
@click.option(
    "--cores", "sizes", multiple=True, type=click.IntRange(1), default=(16, 64, 256), show_default=True
)
@click.option("--log", type=click.File("a"), help="Append every run here, as a line of JSON.")
def main(workload, sizes, log):
    click.echo("| Simulated cores | Seconds | Builds simulated | Builds made |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        (recording := Path(folder, "times.json")).write_text("{}")
        store = Path(folder, "store")
        own = {"BUILD_TIMES": str(recording), "RAYCOMPILE_STORE": str(store), "RAYCOMPILE_FALLBACK": "0"}
        for cores in (0, *sizes):
            with SIDES["running"]() as (backend, env):
                env |= cold_environment(folder) | own | {"SIMULATED_CORES": str(cores)}
                run = first_step(workload, backend, env, "benchmarks.more_cores")
            for shelf in [*store.glob("*/graphs"), *store.glob("*/tuning")]:
                shutil.rmtree(shelf)
            counts = run["stats"]["cache_hits"], run["stats"]["compiled_remote"]
            click.echo(f"| {cores or 'none'} | {run['seconds']:.1f} | {counts[0]} | {counts[1]} |")
            if log:
                print(json.dumps({"workload": workload, "cores": cores, **run}), file=log, flush=True)
            if not cores:
                total = sum(json.loads(recording.read_text()).values())
    click.echo(f"\nThe real cold start's builds took {total:.0f} s in all.")


if __name__ == "__main__":
    _one_run(*sys.argv[1:]) if "SIMULATED_CORES" in os.environ else main()
