"""Several processes compile one workload at once, on one cluster, each with empty caches of its own."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import click

from benchmarks.cold_start import SIDES, cold_environment, first_step

_COLUMNS = ("compiled_remote", "deduplicated", "compiled_local", "benchmarked_remote", "benchmarked_local")
_COLUMNS += ("decisions_made", "decisions_joined")


@click.command(help=__doc__)
@click.argument("workload")
@click.option("--ranks", default=4, show_default=True)
def main(workload, ranks):
    with tempfile.TemporaryDirectory() as folder, SIDES["running"]() as (backend, env):
        envs = [{**cold_environment(folder), **env, "RAYCOMPILE_FALLBACK": "0"} for _ in range(ranks)]
        with ThreadPoolExecutor(ranks) as threads:
            runs = list(threads.map(lambda env: first_step(workload, backend, env), envs))
    click.echo(" | ".join(["Seconds", *_COLUMNS, "Winners"]))
    for run in runs:
        counts = [str(run["stats"][column]) for column in _COLUMNS]
        click.echo(" | ".join([f"{run['seconds']:.1f}", *counts, run["winners"]]))


if __name__ == "__main__":
    main()
