"""Cold start, step time and peak memory of large models on a GPU, beside stock and beside compiling by hand.

Each side is a new process with every cache empty. They start one after another and then stay, so that their
steps can be timed in turns.
"""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import click

from benchmarks.cold_start import SIDES, cold_environment

_TURNS = 12
_STEPS_A_TURN = 3
_SAMPLED = 2**16


def _sample(results):
    """A copy of all the gradients would not fit beside a second process."""
    return [it.detach().flatten()[:: it.numel() // _SAMPLED | 1].clone() for it in results]


def _serve(name, backend, side):
    """Prints the measurement, and then answers each line of input, "gpu" or "wall", with that time."""
    import torch
    from torch._dynamo.utils import compilation_time_metrics as phases

    import raycompile
    from benchmarks.first_step import relative_error, step_ms
    from benchmarks.workloads import WORKLOADS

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
        layers = model.model.layers
        model.model.layers = torch.nn.ModuleList(map(torch.compile, layers))
    else:
        compiled = torch.compile(model, backend=backend, mode=workload.mode)
    step(compiled)
    seconds = time.perf_counter() - start
    dynamo_s = sum(phases["_compile.compile_inner"]) - sum(phases["OutputGraph.call_user_compiler"])
    times = {phase: round(sum(it), 1) for phase, it in phases.items() if sum(it) > 0.5}

    raycompile.wait()
    step(compiled)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        results = _sample(step(compiled))
    peak = torch.cuda.max_memory_allocated()
    with torch.compiler.set_stance("force_eager"):
        references = _sample(step(model))
    errors = [
        relative_error(results[part], references[part])
        for part in (slice(1), slice(1, None))
        if results[part]
    ]
    stats = {**dataclasses.asdict(raycompile.stats()), "slowest": None}
    found = {"seconds": seconds, "dynamo_s": dynamo_s, "peak": peak, "errors": errors}
    answer = {**found, "stats": stats, "phases": times}
    while True:
        model.zero_grad()
        torch.cuda.empty_cache()
        print(json.dumps(answer), flush=True)
        if not (wanted := sys.stdin.readline().strip()):
            os._exit(0)  # Tearing down a large model takes seconds.
        if wanted == "gpu":
            answer = step_ms(lambda: step(compiled), "cuda", steps=5)
            continue
        step(compiled)
        answer = []
        for _ in range(_STEPS_A_TURN):
            start = time.perf_counter()
            step(compiled)
            answer.append(1000 * (time.perf_counter() - start))


class _Side:
    """The process of one side."""

    def __init__(self, stack, name, side):
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        backend, env = stack.enter_context(SIDES["stock" if side == "by hand" else side]())
        script = f"from benchmarks.large_models import _serve; _serve({name!r}, {backend!r}, {side!r})"
        self._name = f"{name} with {side}"
        self.process = subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | cold_environment(folder) | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(self.process)
        self.run = {**self._read(), "wall_ms": []}

    def ask(self, what):
        print(what, file=self.process.stdin, flush=True)
        return self._read()

    def _read(self):
        if not (line := self.process.stdout.readline()):
            raise click.ClickException(f"{self._name} failed")
        return json.loads(line)


def _measure(name, sides):
    started = {}
    with contextlib.ExitStack() as stack:
        for side in sides:
            started[side] = it = _Side(stack, name, side)
            it.run["gpu_ms"] = it.ask("gpu")
            if side == "by hand":  # Three copies of the largest model leave no room for a step.
                it.process.communicate()
        for it in [it for it in started.values() if it.process.poll() is None] * _TURNS:
            it.run["wall_ms"] += it.ask("wall")
    return {side: it.run for side, it in started.items()}


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
@click.option("--side", "sides", multiple=True, type=click.Choice(["by hand", *SIDES]))
@click.option("--log", type=click.File("a"), help="Append every run here, as a line of JSON.")
def main(workloads, sides, log):
    click.echo(
        "| Workload | Side | Seconds | In Dynamo | GPU, ms | Wall, ms | Peak, GB | Error | Pieces, reuses |"
    )
    click.echo("|---" * 9 + "|")
    for name in workloads or ("llama-8b", "llama-32", "llama-8b-decoding"):
        for side, run in _measure(name, sides or ("by hand", "stock", "running")).items():
            wall = f"{statistics.median(run['wall_ms']):.2f}" if run["wall_ms"] else ""
            click.echo(
                f"| {name} | {side} | {run['seconds']:.1f} | {run['dynamo_s']:.1f} | {run['gpu_ms']:.2f} "
                f"| {wall} | {run['peak'] / 1e9:.2f} | {', '.join(f'{it:.2e}' for it in run['errors'])} "
                f"| {run['stats']['pieces_compiled']}, {run['stats']['pieces_reused']} |"
            )
            if log:
                print(json.dumps({"workload": name, "side": side, **run}), file=log, flush=True)


if __name__ == "__main__":
    main()
