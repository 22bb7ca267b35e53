"""The real coordinator under a simulated load: many ranks with the same kernels, and many workers."""

import asyncio
import itertools
import json
import os
import statistics
import time
from pathlib import Path

import click

from tests.support.cluster import LocalCluster

TIMES = Path(__file__).with_name("build_times.json")


def _times(recording):
    if recording is None:
        return json.loads(TIMES.read_text())["seconds"]
    events = map(json.loads, recording.read_text().splitlines())
    return [event["seconds"] for event in events if event.get("how") == "remote"]


def _busy(spans, workers):
    """Between the start of the last worker's first build and the start of the last build."""
    starts = sorted(start for start, _, _ in spans)
    first, last = starts[min(workers, len(starts)) - 1], starts[-1]
    inside = (min(last, start + seconds) - max(first, start) for start, seconds, _ in spans)
    return sum(max(0, seconds) for seconds in inside) / (workers * (last - first)) if last > first else None


async def _measure(jobs_of_ranks, workers):
    import ray

    from benchmarks import simulated

    sleepers = simulated.Sleepers.remote()
    cores_each = 2 if jobs_of_ranks[0][0].is_graph else 1
    coordinator = simulated.MeasuredCoordinator.remote(sleepers, cores_each * workers)
    stored = set()
    await sleepers.ping.remote()
    (cpu_before, bytes_before), began = await coordinator.usage.remote(), time.monotonic()
    polls = await asyncio.gather(
        *(simulated.rank(coordinator, jobs, workers, stored) for jobs in jobs_of_ranks)
    )
    seconds, (cpu, peak), spans = (
        time.monotonic() - began,
        await coordinator.usage.remote(),
        await sleepers.spans.remote(),
    )
    for actor in (coordinator, sleepers):
        ray.kill(actor)
    asks, busy = sum(map(len, jobs_of_ranks)), _busy(spans, workers)
    builds, share = sum(count for _, _, count in spans), f"{busy:.0%}" if busy else ""
    click.echo(
        f"| {len(jobs_of_ranks)} | {workers} | {asks:,} | {builds:,} | {seconds:.1f} | {share} "
        f"| {1e6 * (cpu - cpu_before) / asks:.0f} | {(peak - bytes_before) / 1e6:.0f} | {max(polls):.1f} |"
    )


@click.command(help=__doc__)
@click.option("--recording", type=click.Path(exists=True, path_type=Path), help="Take build times from this.")
@click.option(
    "--ranks", multiple=True, type=int, help="With the same 1,000 kernels. Default: 16, 64 and 256."
)
@click.option(
    "--workers", multiple=True, type=int, help="With 40 distinct kernels each. Default: 64, 256 and 1,000."
)
@click.option("--graph-actors", multiple=True, type=int, help="With 8 distinct graphs each. Default: 1,000.")
def main(recording, ranks, workers, graph_actors):
    times = _times(recording)
    if not (ranks or workers or graph_actors):
        ranks, workers, graph_actors = (16, 64, 256), (64, 256, 1000), (1000,)
    with LocalCluster(0, env={"PYTHONPATH": os.getcwd()}) as cluster:
        os.environ.update(cluster.client_env)
        import ray

        from benchmarks.simulated import graph_job, job

        def jobs(prefix, count):
            return [job(f"{prefix}.{n}", seconds) for n, seconds in zip(range(count), itertools.cycle(times))]

        ray.init(cluster.address, logging_level="ERROR")
        click.echo(f"Simulated. Builds take {statistics.mean(times):.2f} s on average.\n")
        click.echo(
            "| Ranks | Workers | Asks | Builds | Seconds | Busy | CPU an ask, µs | Growth, MB "
            + "| Longest poll, s |\n"
            + "|---" * 9
            + "|"
        )
        for count in ranks:
            asyncio.run(_measure([jobs("same", 1000)] * count, 64))
        for count in workers:
            asyncio.run(_measure([jobs(rank, 40 * count // 8) for rank in range(8)], count))
        for count in graph_actors:
            graphs = [
                [graph_job(f"{rank}.{n}", 2 + (rank + n) % 11) for n in range(count)] for rank in range(8)
            ]
            asyncio.run(_measure(graphs, count))
        ray.shutdown()


if __name__ == "__main__":
    main()
