"""What guessing a model's pieces while Dynamo traces gains or costs, on a simulated H100.

Tracing, code generation and Triton's builds are real. Tensors are fake and nothing is launched. The clock
stops once the forward and the backward code are loaded. Actors are ready before it starts, as after a head
start.
"""

import json
import os
import statistics
import sys
import tempfile
import time

import click

from benchmarks.cold_start import SIDES, cold_environment, first_step


def _run_side(name, side):
    import tests.support.cuda_stub  # noqa: F401, I001
    import pytest
    import torch
    from torch._dynamo.utils import compilation_time_metrics as phases
    from torch._subclasses import FakeTensorMode

    import raycompile
    from benchmarks.workloads import WORKLOADS
    from raycompile.frontend.warmup import first_layers
    from raycompile.graph.caching import fingerprint
    from tests.support import fake_gpu
    from tests.support.pieces import Stack, residual
    from tests.support.stub_driver import on_gpu, weights_on_gpu

    fake_gpu.install(patch := pytest.MonkeyPatch(), has_cuda_stub=True)
    patch.setattr(fingerprint, "STOCK", {*fingerprint.STOCK, "tests"})
    torch._inductor.config.shape_padding = False  # It would need timings.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    if side == "off":
        first_layers.NODES_FOR_A_GUESS = ()

    def compile_(model, inputs):
        with FakeTensorMode(allow_non_fake_inputs=True):
            weights = weights_on_gpu(model, 0)
            fakes = {name: on_gpu(it, 0) if torch.is_tensor(it) else it for name, it in inputs.items()}
        with torch.nn.utils.stateless._reparametrize_module(model, weights, tie_weights=True):
            fake_gpu.compile_frame(lambda: model(**fakes))

    raycompile.configure(fallback=False, worker_wait_s=120, pieces="on")
    compile_(Stack(residual), {"x": torch.randn(4, 8)})
    raycompile.configure(pieces="auto")
    with torch.device("meta"):
        model, inputs = WORKLOADS[name].make()
    model.loss_type = "ForCausalLM"
    start = time.perf_counter()
    compile_(model, inputs | {"labels": inputs["input_ids"]})
    found = {
        "seconds": time.perf_counter() - start,
        "backend_s": phases["OutputGraph.call_user_compiler"][-1],
    }
    assert not raycompile.stats().fallback_reasons, raycompile.stats()
    print(json.dumps(found))


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
@click.option("--runs", default=3)
def main(workloads, runs):
    click.echo("| Workload | Guessing | Seconds | Of that, after Dynamo's tracing |\n|---|---|---|---|")
    for name in workloads or ("llama-8b", "gpt2"):
        found = {"off": [], "on": []}
        for side in [*found] * runs:
            with (
                tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
                SIDES["running"]() as (_, env),
            ):
                env |= cold_environment(folder) | {"RAYCOMPILE_STORE": f"{folder}/store", "SIDE": side}
                found[side].append(first_step(name, side, env, "benchmarks.guessing"))
        for side, results in found.items():
            medians = (statistics.median(run[it] for run in results) for it in ("seconds", "backend_s"))
            click.echo(f"| {name} | {side} | {' | '.join(f'{it:.1f}' for it in medians)} |")


if __name__ == "__main__":
    _run_side(*sys.argv[1:]) if "SIDE" in os.environ else main()
