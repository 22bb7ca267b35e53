"""Cold start, step time and peak memory of large models on a GPU, beside stock and beside compiling by hand.

Each side is a new process with every cache empty, and they run one after another. A side that names the
backend then loads stock's code too, from the caches that stock's side has left, and times both in turns.
`new node` has the store that `run` has filled.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import click

from benchmarks.cold_start import RUN, SIDES, STEPS_A_TURN, TURNS, cold_environment

_SAMPLED = 2**16
_LEAST_TIMED_S = 8
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_SCRIPT = "from benchmarks.large_models import _run_side; _run_side()"
"""It is the same for each side, since the store knows a program by its command."""
_STARTS_AS = {"by hand": "stock", "new node": "run"}


def _sample(results):
    """A copy of all the gradients would count in the peak of memory."""
    local = (it.detach().to_local() if hasattr(it, "to_local") else it.detach() for it in results)
    return [it.flatten()[:: it.numel() // _SAMPLED | 1].clone() for it in local]


def _compare_steps(step, functions, eager):
    """By name: each function's wall time, GPU time, peak memory and errors.

    A shared host flips between two speeds, so one side's median can be of the fast and another's of the slow.
    The ratio to the first function is therefore taken turn by turn.
    """
    import torch

    from benchmarks.first_step import relative_error, step_ms

    def seeded(function):
        torch.manual_seed(0)
        return _sample(step(function))

    def turn_ms(function):
        step(function)
        return 1000 * statistics.median(
            timeit.repeat(lambda: step(function), "gc.enable()", number=1, repeat=STEPS_A_TURN)
        )

    with torch.compiler.set_stance("force_eager"):
        references = seeded(eager)
    found = {}
    for name, function in functions.items():
        step(function)
        torch.cuda.reset_peak_memory_stats()
        for _ in range(3):
            results = seeded(function)
        parts = (part for part in (slice(1), slice(1, None)) if results[part])
        errors = [relative_error(results[part], references[part]) for part in parts]
        found[name] = {"peak": torch.cuda.max_memory_allocated(), "errors": errors}
    turns, end = [], time.perf_counter() + _LEAST_TIMED_S
    while len(turns) < TURNS or time.perf_counter() < end:
        turns.append([turn_ms(function) for function in functions.values()])
    # The profiler slows later launches, so it comes last.
    for side, (name, function) in enumerate(functions.items()):
        found[name]["turns_ms"] = [turn[side] for turn in turns]
        found[name]["wall_ms"] = statistics.median(found[name]["turns_ms"])
        found[name]["ratio"] = statistics.median(turn[side] / turn[0] for turn in turns)
        found[name]["gpu_ms"] = step_ms(lambda function=function: step(function), "cuda", steps=5)
    return found


def _run_side():
    import torch
    from torch._dynamo.utils import compilation_time_metrics as phases

    import raycompile
    from benchmarks.workloads import WORKLOADS

    name, backend, side, stocks_caches = json.loads(os.environ["SIDE"])
    workload = WORKLOADS[name]
    model, inputs = workload.build()
    cached = getattr(inputs.get("past_key_values"), "layers", ())
    lengths = [(it.cumulative_length, it.cumulative_length.clone()) for it in cached]

    def step(function):
        if lengths:  # Every step decodes the same token.
            torch._foreach_copy_(*map(list, zip(*lengths, strict=True)))
        return workload.step(function, inputs)

    start, compiled = time.perf_counter(), model
    if side == "by hand":  # Such blocks cannot share CUDA graphs.
        model.model.layers = torch.nn.ModuleList(map(torch.compile, model.model.layers))
    else:
        compiled = workload.compile(model, backend)
    workload.first_steps(compiled, inputs)
    found = {"seconds": time.perf_counter() - start}
    found["dynamo_s"] = sum(phases["_compile.compile_inner"]) - sum(phases["OutputGraph.call_user_compiler"])
    found["phases"] = {phase: round(sum(it), 1) for phase, it in phases.items() if sum(it) > 0.5}
    raycompile.wait()
    found["compiled_at"] = time.perf_counter() - start
    found["stats"] = {**dataclasses.asdict(raycompile.stats()), "slowest": None}
    if backend == "raycompile" and stocks_caches and "background" not in side:
        step(compiled)
        raycompile.shutdown()
        os.environ.update(stocks_caches)
        torch._inductor.utils.clear_caches()
        torch._dynamo.pgo.reset_code_state()  # Stock's graphs are to become dynamic when ours did.
        workload.first_steps(stock := workload.compile(model, "inductor"), inputs)
        found["steps"] = _compare_steps(step, {"stock": stock, side: compiled}, model)
    print(json.dumps(found), flush=True)
    os._exit(0)  # Tearing down a large model takes seconds.


def _measure(name, side, folder):
    """Stock's caches stay in `folder`."""
    stocks = {it: str(Path(folder, name, it)) for it in _CACHES}
    with SIDES[_STARTS_AS.get(side, side)]() as (backend, env):
        command = [sys.executable, "-c", _SCRIPT]
        if env.pop("RAYCOMPILE_ENABLE", None):
            command = [*RUN, *command]
        env = os.environ | cold_environment(folder) | env | (stocks if side == "stock" else {})
        env["SIDE"] = json.dumps([name, backend, side, stocks if Path(folder, name).exists() else {}])
        if side in ("run", "new node"):
            env["RAYCOMPILE_STORE"] = str(Path(folder, f"{name}-store"))
        if side == "run":
            shutil.rmtree(env["RAYCOMPILE_STORE"], ignore_errors=True)
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
            line = next((it for it in process.stdout if it.startswith("{")), None)
    if line is None:
        raise click.ClickException(f"{name} with {side} failed")
    return json.loads(line)


def _row(name, side, run):
    steps = run.get("steps", {}).values()

    def both(show):
        return ", ".join(map(show, steps))

    cells = [
        *(name, side, f"{run['seconds']:.1f}", f"{run['dynamo_s']:.1f}"),
        both(lambda it: f"{it['wall_ms']:.2f}"),
        both(lambda it: f"{it['ratio']:.3f}"),
        both(lambda it: f"{it['gpu_ms']:.2f}"),
        both(lambda it: f"{it['peak'] / 1e9:.2f}"),
        both(lambda it: "/".join(f"{error:.3f}" for error in it["errors"])),
        f"{run['stats']['pieces_compiled']}, {run['stats']['pieces_reused']}",
    ]
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
@click.option("--side", "sides", multiple=True, type=click.Choice([*_STARTS_AS, *SIDES]))
@click.option("--log", type=click.File("a"), help="Append every run here, as a line of JSON.")
@click.option(
    "--folder", type=click.Path(file_okay=False), help="Keep stock's caches here, for a later command."
)
def main(workloads, sides, log, folder):
    heads = (
        "Workload",
        "Side",
        "Seconds",
        "In Dynamo",
        "Wall, ms",
        "Turn by turn",
        "GPU, ms",
        "Peak, GB",
        "Errors",
        "Pieces, reuses",
    )
    click.echo(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    with contextlib.ExitStack() as stack:
        folder = folder or stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        os.makedirs(folder, exist_ok=True)
        for name in workloads or ("llama-8b", "vit", "gpt2"):
            for side in sides or ("stock", "private"):
                click.echo(_row(name, side, run := _measure(name, side, folder)))
                if log:
                    print(json.dumps({"workload": name, "side": side, **run}), file=log, flush=True)


if __name__ == "__main__":
    main()
