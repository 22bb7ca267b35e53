"""The first step and all stalls with `background` on, on a GPU, beside stock Inductor.

A step's stall is its time beyond that of a usual step, eager or compiled as it ran.
"""

import json
import statistics
import sys
import tempfile
import time

import click

from benchmarks.cold_start import SIDES, cold_environment, first_step

_LENGTHS = (512, 96, 200, 333, 64, 480, 129, 256)
_LONGEST_S = 300
_COMPILED_ROUNDS = 10


def _measure(name, backend):
    import torch

    import raycompile
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[name]
    model, inputs = workload.build()
    lengths = _LENGTHS[: 1 if workload.trains else None]
    batches = [inputs | {"input_ids": inputs["input_ids"][:, :it].contiguous()} for it in lengths]
    raycompile.configure(background=True)
    began, steps = time.perf_counter(), []
    compiled = torch.compile(model, backend=backend, mode=workload.mode)

    def run_round():
        """Returns whether any of it was eager."""
        for length, batch in zip(lengths, batches, strict=True):
            start, before = time.perf_counter(), raycompile.stats().eager_calls
            workload.step(compiled, batch)
            kind = length, raycompile.stats().eager_calls > before
            steps.append((kind, time.perf_counter() - start, time.perf_counter() - began))
        return any(is_eager for (_, is_eager), _, _ in steps[-len(batches) :])

    while run_round() and time.perf_counter() - began < _LONGEST_S:
        pass
    compiled_at = steps[-1][2]
    for _ in range(_COMPILED_ROUNDS):
        run_round()
    times = {kind: [seconds for it, seconds, _ in steps if it == kind] for kind, _, _ in steps}
    # A step that ran eagerly only once or twice is held against the compiled one.
    usual = {
        kind: statistics.median(it if len(it) > 2 else times[kind[0], False]) for kind, it in times.items()
    }
    stalls = [(at, seconds - usual[kind]) for kind, seconds, at in steps if seconds > 1.5 * usual[kind]]
    return {
        "first_s": steps[0][2],
        "stalls_s": sum(seconds for _, seconds in stalls),
        "longest_later_s": max((seconds for _, seconds in stalls[1:]), default=0),
        "compiled_at_s": compiled_at,
        "step_ms": 1000 * sum(usual[kind] for kind, _, _ in steps[-len(batches) :]),
        "stalls": [(round(at, 1), round(seconds, 2)) for at, seconds in stalls if seconds > 0.2],
        "stats": {**vars(raycompile.stats()), "slowest": None},
    }


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
@click.option("--side", "sides", multiple=True, type=click.Choice(list(SIDES)))
@click.option("--log", type=click.File("a"), help="Append every run here, as a line of JSON.")
def main(workloads, sides, log):
    """An inference workload is served in a loop over eight lengths."""
    click.echo(
        "| Workload | Side | First step | All stalls | Longest later stall | Compiled at | Round, ms |"
    )
    click.echo("|---" * 7 + "|")
    for name in workloads or ("llama-32", "llama-1b"):
        for side in sides or ("stock", "running"):
            with tempfile.TemporaryDirectory() as folder, SIDES[side]() as (backend, env):
                run = first_step(name, backend, cold_environment(folder) | env, module=__spec__.name)
            fields = ("first_s", "stalls_s", "longest_later_s", "compiled_at_s", "step_ms")
            click.echo(f"| {name} | {side} | {' | '.join(f'{run[it]:.1f}' for it in fields)} |")
            if log:
                print(json.dumps({"workload": name, "side": side, **run}), file=log, flush=True)


if __name__ == "__main__":
    if sys.argv[2:] in (["inductor"], ["raycompile"]):  # One side's own process.
        print(json.dumps(_measure(*sys.argv[1:])))
    else:
        main()
