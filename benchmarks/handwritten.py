"""The first step of programs that launch their own Triton kernels, on a GPU, beside Triton alone.

Each side is a new process with every cache empty. `thread pool` is Triton's own, on the same cores.
`new node` has the store that `run` has filled. Errors are against stock's outputs and gradients.
"""

import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import click

from benchmarks.cold_start import RUN, cold_environment

SIDES = "stock", "thread pool", "run", "new node"


def _build_configs_in_threads():
    from triton.runtime._async_compile import AsyncCompileMode
    from triton.runtime.autotuner import Autotuner

    prune, pool = Autotuner.prune_configs, concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    def prune_and_build(tuner, kwargs):
        configs = prune(tuner, kwargs)
        with AsyncCompileMode(pool, ignore_errors=True):
            for config in configs:
                tuner.fn.run(*tuner.nargs.values(), **kwargs | config.all_kwargs() | {"warmup": True})
        return configs

    Autotuner.prune_configs = prune_and_build


def _run_side():
    import torch

    import raycompile
    from benchmarks.first_step import relative_error
    from benchmarks.handwritten_workloads import WORKLOADS

    name, side, folder = json.loads(os.environ["SIDE"])
    if side == "thread pool":
        _build_configs_in_threads()
    torch.manual_seed(0)
    with torch.device("cuda"):
        step = WORKLOADS[name]()

    def timed():
        torch.cuda.synchronize()
        start, results = time.perf_counter(), step()
        torch.cuda.synchronize()
        return time.perf_counter() - start, results

    seconds, results = timed()
    if side == "stock":
        torch.save(results, f"{folder}/results.pt")
    error, stats = relative_error(results, torch.load(f"{folder}/results.pt")), raycompile.stats()
    found = {"seconds": seconds, "step_ms": 1000 * statistics.median(timed()[0] for _ in range(30))}
    print(json.dumps(found | {"error": error, "stats": vars(stats)}))


def _measure(name, side, folder):
    """The command is the same each time, since the store knows a program by that."""
    script = "from benchmarks.handwritten import _run_side; _run_side()"
    command = [*(RUN if side in ("run", "new node") else ()), sys.executable, "-c", script]
    env = os.environ | cold_environment(folder) | {"RAYCOMPILE_STORE": f"{folder}/store"}
    env["SIDE"] = json.dumps([name, side, folder])
    env.pop("TRITON_PTXAS_PATH", None)  # Only Inductor needs it.
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
@click.option("--side", "sides", multiple=True, type=click.Choice(SIDES[1:]), help="Stock always runs.")
def main(workloads, sides):
    click.echo("| Workload | Side | Seconds | Ratio | Step, ms | Ratio | Error | Remote | Local | Timed |")
    click.echo("|---" * 10 + "|")
    for name in workloads or ("delta-rule", "gla", "liger", "launches"):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            runs = {}
            for side in ("stock", *(sides or SIDES[1:])):
                runs[side] = run = _measure(name, side, folder)
                ratios = (
                    f"{run[it]:.2f} | {run[it] / runs['stock'][it]:.2f}x" for it in ("seconds", "step_ms")
                )
                counts = (
                    run["stats"][it] for it in ("compiled_remote", "compiled_local", "benchmarked_local")
                )
                cells = name, side, *ratios, f"{run['error']:.1e}", *map(str, counts)
                click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
