"""One measurement, printed as JSON: `python -m benchmarks.first_step WORKLOAD BACKEND`."""

import dataclasses
import hashlib
import json
import os
import statistics
import sys
import time

import torch
from torch._dynamo.utils import compilation_time_metrics
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import raycompile
from benchmarks.workloads import WORKLOADS


def relative_error(results, references):
    pairs = [
        (result.float(), reference.float()) for result, reference in zip(results, references, strict=True)
    ]
    difference = sum((result - reference).square().sum() for result, reference in pairs)
    return (difference / sum(reference.square().sum() for _, reference in pairs)).sqrt().item()


def step_ms(step, device, steps=20):
    """GPU time where there is a GPU: wall time per step is noisy on models this small."""
    for _ in range(3):
        step()
    if device == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(steps):
                step()
        return sum(event.self_device_time_total for event in profile.key_averages()) / steps / 1000
    times = []
    for _ in range(steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1000


def _winners():
    """A digest of the graphs' Triton kernels, each with the config that it runs in."""
    kernels = [
        kernel
        for module in PyCodeCache.modules
        if hasattr(module, "async_compile") or hasattr(module, "Runner")
        for kernel in vars(module).values()
        if isinstance(kernel, CachingAutotuner)
    ]
    chosen = {(kernel.fn.src.partition("(")[2], str(kernel.launchers[0].config)) for kernel in kernels}
    return f"{len(chosen)} kernels, {hashlib.sha256(repr(sorted(chosen)).encode()).hexdigest()[:12]}"


def measure(name, backend):
    workload = WORKLOADS[name]
    model, inputs = workload.build()
    if cores := os.environ.get("DRIVER_CORES"):
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), sorted(os.sched_getaffinity(0))[: int(cores)])
    start = time.perf_counter()
    compiled = torch.compile(model, backend=backend, mode=workload.mode)
    results = workload.step(compiled, inputs)
    seconds = time.perf_counter() - start

    stats = raycompile.stats()
    phases = {
        phase: round(sum(times), 2) for phase, times in compilation_time_metrics.items() if sum(times) > 0.3
    }
    results = [result.detach().clone() for result in results]
    references = workload.step(model, inputs)
    return {
        "seconds": seconds,
        "logits_error": relative_error(results[:1], references[:1]),
        "gradient_error": relative_error(results[1:], references[1:]) if workload.trains else None,
        "step_ms": step_ms(lambda: workload.step(compiled, inputs), workload.device),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "stats": {**dataclasses.asdict(stats), "slowest": stats.slowest[:3]},
        "phases": phases,
        "winners": _winners(),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
