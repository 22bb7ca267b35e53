"""How long after our last build a Ray task starts, if it has been waiting for the cluster's only CPU."""

import os
import statistics
import tempfile
import time

import click

from tests.support.cluster import LocalCluster
from tests.support.tiny_jobs import TinyJobs, answer


@click.command(help=__doc__)
@click.option("--repeat", default=5, show_default=True, type=click.IntRange(1))
def main(repeat):
    with LocalCluster(1) as cluster, tempfile.TemporaryDirectory() as folder:
        os.environ.update(cluster.client_env)
        import ray

        import raycompile

        ray.init(cluster.address, logging_level="ERROR")
        (jobs := TinyJobs(folder)).address = cluster.address
        waits = []
        for number in range(repeat):
            build = jobs.submit(number, "sleep 1")
            jobs.running(number)
            task = ray.remote(lambda: time.time()).remote()
            answer(build)
            built_at = time.time()
            waits.append(ray.get(task) - built_at)
        raycompile.shutdown()
        ray.shutdown()
    click.echo(f"Median {statistics.median(waits):.1f} s, longest {max(waits):.1f} s")


if __name__ == "__main__":
    main()
