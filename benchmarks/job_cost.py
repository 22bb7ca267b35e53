"""The driver's CPU time for each Triton job, from making it to installing its files."""

import itertools
import time
from collections import Counter
from unittest import mock

import click

from benchmarks.many_kernels import build_all
from raycompile.kernels import triton_builds, triton_jobs
from tests.support.cluster import CORES, LocalCluster

_WARM_UP = 100


def _timed(module, name, seconds):
    original = getattr(module, name)

    def call(*args):
        start = time.thread_time()
        result = original(*args)
        seconds[name] += time.thread_time() - start
        return result

    return mock.patch.object(module, name, call)


def _other_threads_seconds():
    return time.process_time() - time.thread_time()


@click.command(help=__doc__)
@click.option("--kernels", default=1000, show_default=True, type=click.IntRange(1))
def main(kernels):
    seconds = Counter()
    with (
        LocalCluster(CORES) as cluster,
        _timed(triton_builds, "start_all", seconds),
        _timed(triton_jobs, "triton_hash", seconds),
    ):
        results = build_all(cluster, kernels + 2 * _WARM_UP)
        assert all(itertools.islice(results, _WARM_UP))
        seconds.clear()
        before = _other_threads_seconds()
        assert all(itertools.islice(results, kernels))
        parts = {
            "Triton's hash of the kernel": seconds["triton_hash"],
            "Making the job": seconds["start_all"] - seconds["triton_hash"],
            "Sending it and installing its files, on other threads": _other_threads_seconds() - before,
        }
        assert all(results)
    for name, total in parts.items():
        click.echo(f"{name}: {total / kernels * 1000:.2f} ms a job")


if __name__ == "__main__":
    main()
