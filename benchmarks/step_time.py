"""Time a step of both backends in one process, in turns. On a noisy CPU, separate runs differ by far more."""

import os
import statistics
import tempfile
import time

import click

from benchmarks.cold_start import cold_environment


@click.command(help=__doc__)
@click.argument("name", default="distilgpt2")
@click.option("--turns", default=200, show_default=True)
def main(name, turns):
    import torch
    from torch._inductor.utils import clear_caches

    import raycompile
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[name]
    model, inputs = workload.build()
    raycompile.configure(address="local", fallback=False)
    with tempfile.TemporaryDirectory() as folder:
        compiled = {}
        for backend in ("inductor", "raycompile"):
            os.environ.update(cold_environment(folder))
            clear_caches()
            compiled[backend] = torch.compile(model, backend=backend, mode=workload.mode)
            workload.step(compiled[backend], inputs)
        built = raycompile.stats().compiled_remote
        raycompile.shutdown()
        times = {backend: [] for backend in compiled}
        for _ in range(turns):
            for backend, function in compiled.items():
                start = time.perf_counter()
                workload.step(function, inputs)
                times[backend].append(time.perf_counter() - start)
    stock, ours = (1000 * statistics.median(seconds) for seconds in times.values())
    click.echo(
        f"Stock {stock:.2f} ms, raycompile {ours:.2f} ms ({ours / stock:.3f}x), {built} kernels from actors"
    )


if __name__ == "__main__":
    main()
