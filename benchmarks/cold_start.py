"""Time from `torch.compile` to the end of the first step, beside stock Inductor.

The sides alternate, each run in a new process with every cache empty.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from raycompile.jobs.places import Places
from tests.support.cluster import CORES, LocalCluster, eventually
from tests.support.tiny_jobs import TinyJobs

RUN = sys.executable, "-c", "from raycompile.cli import main; main()", "run"
RAYS_NICENESS = {"RAY_worker_niceness": "15"}  # Its default, which the tests' clusters change.

# Sides time their later steps in turns, so that a host that drifts slows all alike.
TURNS = 15
STEPS_A_TURN = 3


def cold_environment(folder):
    names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR", "XDG_CACHE_HOME")
    env = {name: tempfile.mkdtemp(dir=folder) for name in names}
    # Otherwise torch 2.11's workers and main process disagree on the hash, and build candidates twice.
    if (ptxas := Path(Places.here().torch, "bin", "ptxas")).exists():
        env["TRITON_PTXAS_PATH"] = str(ptxas)
    return env


def first_step(workload, backend, env, module="benchmarks.first_step"):
    command = [sys.executable, "-m", module, workload, backend]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
    if done.returncode != 0:
        raise click.ClickException(f"{workload} failed with {backend}:\n{done.stderr[-5000:]}")
    warnings = [line for line in done.stderr.splitlines() if "raycompile:" in line]
    return {**json.loads(done.stdout.splitlines()[-1]), "warnings": warnings}


@contextlib.contextmanager
def _stock():
    yield "inductor", {}


@contextlib.contextmanager
def _running(**variables):
    """Ray is up before the clock starts, and has never run raycompile."""
    with LocalCluster(CORES, env=RAYS_NICENESS) as cluster:
        yield "raycompile", {**cluster.client_env, "RAYCOMPILE_ADDRESS": cluster.address, **variables}


@contextlib.contextmanager
def _narrow():
    """Stock on a host with two cores for each GPU."""
    yield "inductor", {"DRIVER_CORES": "2"}


@contextlib.contextmanager
def _apart():
    """The driver has those two cores, and the cluster all the others."""
    if len(cores := sorted(os.sched_getaffinity(0))) < 3:
        raise click.ClickException("This side needs more than two cores.")
    os.sched_setaffinity(0, cores[2:])
    try:
        cluster = LocalCluster(len(cores) - 2, env=RAYS_NICENESS)
    finally:
        os.sched_setaffinity(0, cores)
    with cluster:
        yield "raycompile", {**cluster.client_env, "RAYCOMPILE_ADDRESS": cluster.address, "DRIVER_CORES": "2"}


@contextlib.contextmanager
def _private(backend="raycompile", **variables):
    """Starting Ray counts."""
    yield backend, {"RAYCOMPILE_ADDRESS": "local", **variables}


@contextlib.contextmanager
def _busy():
    """Another client holds every worker throughout. Its builds sleep, as if their cores were elsewhere."""
    with LocalCluster(CORES, env=RAYS_NICENESS) as cluster, tempfile.TemporaryDirectory() as folder:
        tiny_jobs = TinyJobs(folder)
        tiny_jobs.address = cluster.address
        script = tiny_jobs.script(
            f"[tiny_jobs.submit(n, HANG) for n in range({2 * CORES})]; sys.stdin.read()"
        )
        with subprocess.Popen(script, stdin=subprocess.PIPE, env=os.environ | cluster.client_env):
            eventually(lambda: len(tiny_jobs.runs()) == CORES)
            yield "raycompile", {**cluster.client_env, "RAYCOMPILE_ADDRESS": cluster.address}


SIDES = {
    "stock": _stock,
    "running": _running,
    "pieces on": lambda: _running(RAYCOMPILE_PIECES="on"),
    "background": lambda: _running(RAYCOMPILE_BACKGROUND="1"),
    "private": _private,
    "default": lambda: _private(RAYCOMPILE_ADDRESS=""),
    "private, background": lambda: _private(RAYCOMPILE_BACKGROUND="1"),
    "run": lambda: _private("inductor", RAYCOMPILE_ENABLE="1"),
    "run, background": lambda: _private("inductor", RAYCOMPILE_ENABLE="1", RAYCOMPILE_BACKGROUND="1"),
    "busy": _busy,
    "narrow": _narrow,
    "apart": _apart,
}
PRIMED = ["running+header", "stock+probes", "running+probes", "private+probes"]


def _prime(backend, env):
    """Compile another function, so that the header and the probes are there."""
    script = f"import torch; torch.compile(lambda x: x.sin(), backend={backend!r})(torch.ones(64))"
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | env | {"RAYCOMPILE_FALLBACK": "0"}, check=True
    )


def _run(workload, side, then_warm):
    """Yields each run with its name."""
    kind, _, has = side.partition("+")
    with tempfile.TemporaryDirectory() as folder, SIDES[kind]() as (backend, env):
        caches = cold_environment(folder)
        if has == "header":
            _prime(backend, cold_environment(folder) | env | {"RAYCOMPILE_STORE_MODE": "off"})
        elif has == "probes":
            _prime(backend, caches | env)
        yield side, first_step(workload, backend, caches | env)
        if then_warm:
            yield f"{side}, own caches warm", first_step(workload, backend, caches | env)
        if then_warm and side != "stock":
            emptied = cold_environment(folder) | {"XDG_CACHE_HOME": caches["XDG_CACHE_HOME"]}
            yield f"{side}, store warm", first_step(workload, backend, emptied | env)


def _rows(workload, runs):
    def median(side, field):
        values = [run[field] for run in runs[side] if run[field] is not None]
        return statistics.median(values) if values else None

    base = "stock" if "stock" in runs else next(iter(runs))
    for side in runs:
        seconds, step_ms = median(side, "seconds"), median(side, "step_ms")
        errors = [median(side, field) for field in ("logits_error", "gradient_error")]
        stats = runs[side][-1]["stats"]
        yield (
            f"| {workload} | {side} | {seconds:.1f} | {seconds / median(base, 'seconds'):.2f}x "
            f"| {step_ms:.2f} | {step_ms / median(base, 'step_ms'):.3f}x "
            f"| {', '.join(f'{error:.1e}' for error in errors if error is not None)} "
            f"| {stats['compiled_remote']} | {stats['compiled_local']} "
            f"| {stats['benchmarked_remote'] + stats['benchmarked_local']} |"
        )


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
@click.option(
    "--side",
    "sides",
    multiple=True,
    type=click.Choice([*SIDES, *PRIMED]),
    help="Default: stock, running and private. With +header the node has the precompiled header. "
    "With +probes the verdicts on the CPU are cached too.",
)
@click.option(
    "--repeat", default=3, show_default=True, type=click.IntRange(1), help="Runs to take the median of."
)
@click.option("--log", type=click.File("a"), help="Append every run here, as a line of JSON.")
@click.option(
    "--then-warm", is_flag=True, help="After each run, one on its own caches, and one on the store alone."
)
def main(workloads, sides, repeat, log, then_warm):
    import torch

    from benchmarks.workloads import WORKLOADS

    if unknown := set(workloads) - WORKLOADS.keys():
        raise click.BadParameter(f"{unknown.pop()!r} is not one of {', '.join(WORKLOADS)}")
    workloads = workloads or (["gpt2", "bart", "llama"] if torch.cuda.is_available() else ["distilgpt2"])
    click.echo(f"torch {torch.__version__}, {CORES} cores, median of {repeat}\n")
    click.echo("| Workload | Side | Seconds | Ratio | Step, ms | Ratio | Error | Remote | Local | Timed |")
    click.echo("|---" * 10 + "|")
    for workload in workloads:
        runs = {}
        for side in (sides or ("stock", "running", "private")) * repeat:
            for name, run in _run(workload, side, then_warm):
                runs.setdefault(name, []).append(run)
                if log:
                    print(json.dumps({"workload": workload, "side": name, **run}), file=log, flush=True)
        click.echo("\n".join(_rows(workload, runs)))


if __name__ == "__main__":
    main()
