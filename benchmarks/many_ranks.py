"""Several processes compile one workload at once, on one cluster, each with empty caches of its own."""

import contextlib
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait

import click
import psutil

from benchmarks.cold_start import SIDES, cold_environment, first_step

_COLUMNS = (
    "compiled_remote",
    "deduplicated",
    "cache_hits",
    "compiled_local",
    "benchmarked_remote",
    "benchmarked_local",
)
_COLUMNS += ("decisions_made", "decisions_joined")


def _helpers_pss():
    total = 0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += 0 if "benchmarks.first_step" in process.cmdline() else process.memory_full_info().pss
    return total


@click.command(help=__doc__)
@click.argument("workload")
@click.option("--ranks", default=4, show_default=True)
def main(workload, ranks):
    with tempfile.TemporaryDirectory() as folder, SIDES["running"]() as (backend, env):
        env |= {"RAYCOMPILE_FALLBACK": "0", "LOCAL_WORLD_SIZE": str(ranks)}
        envs = [cold_environment(folder) | env for _ in range(ranks)]
        with ThreadPoolExecutor(ranks) as threads:
            pending = [threads.submit(first_step, workload, backend, env) for env in envs]
            peak = 0
            while wait(pending, timeout=5).not_done:
                peak = max(peak, _helpers_pss())
        runs = [run.result() for run in pending]
    click.echo(f"All processes but the ranks held at most {peak / 1e9:.2f} GB (PSS, sampled every 5 s)")
    click.echo(" | ".join(["Seconds", *_COLUMNS, "Winners"]))
    for run in runs:
        counts = [str(run["stats"][column]) for column in _COLUMNS]
        click.echo(" | ".join([f"{run['seconds']:.1f}", *counts, run["winners"]]))


if __name__ == "__main__":
    main()
