"""The first step of programs that launch their own Triton kernels, on a GPU, beside Triton alone.

Each side is a new process with every cache empty. `thread pool` is Triton's own, on the same cores.
`new node` has the store that `run` has filled. Errors are against stock's outputs and gradients.
The processes stay until all have had their first step, and then time further steps in turns.
"""

import concurrent.futures
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import click

from benchmarks.cold_start import RUN, STEPS_A_TURN, TURNS, cold_environment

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
    raycompile.shutdown()  # The next side is to find the store filled.
    print(json.dumps({"seconds": seconds, "error": error, "stats": vars(stats)}), flush=True)
    for _ in sys.stdin:
        timed()
        print(json.dumps([1000 * timed()[0] for _ in range(STEPS_A_TURN)]), flush=True)


def _start(name, side, folder):
    """The command is the same each time, since the store knows a program by that."""
    script = "from benchmarks.handwritten import _run_side; _run_side()"
    command = [*(RUN if side in ("run", "new node") else ()), sys.executable, "-c", script]
    env = os.environ | cold_environment(folder) | {"RAYCOMPILE_STORE": f"{folder}/store"}
    env["SIDE"] = json.dumps([name, side, folder])
    env.pop("TRITON_PTXAS_PATH", None)  # Only Inductor needs it.
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _answer(process):
    if (line := next((it for it in process.stdout if it.startswith(("{", "["))), None)) is None:
        raise click.ClickException("A side has failed.")
    return json.loads(line)


def _step_ms(processes):
    """By side."""
    times = {side: [] for side in processes}
    for side, process in [*processes.items()] * TURNS:
        print(file=process.stdin, flush=True)
        times[side] += _answer(process)
    return {side: statistics.median(it) for side, it in times.items()}


def _measure(name, sides):
    runs, processes = {}, {}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.ExitStack() as stack:
        for side in sides:
            processes[side] = stack.enter_context(_start(name, side, folder))
            runs[side] = _answer(processes[side])
        return {side: runs[side] | {"step_ms": ms} for side, ms in _step_ms(processes).items()}


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
@click.option("--side", "sides", multiple=True, type=click.Choice(SIDES[1:]), help="Stock always runs.")
def main(workloads, sides):
    click.echo("| Workload | Side | Seconds | Ratio | Step, ms | Ratio | Error | Remote | Local | Timed |")
    click.echo("|---" * 10 + "|")
    for name in workloads or ("delta-rule", "gla", "liger", "launches"):
        runs = _measure(name, ("stock", *(sides or SIDES[1:])))
        for side, run in runs.items():
            ratios = (f"{run[it]:.2f} | {run[it] / runs['stock'][it]:.2f}x" for it in ("seconds", "step_ms"))
            counts = (run["stats"][it] for it in ("compiled_remote", "compiled_local", "benchmarked_local"))
            cells = name, side, *ratios, f"{run['error']:.1e}", *map(str, counts)
            click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
