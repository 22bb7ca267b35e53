"""Hooks that notice untrusted timings, and keep them out of the local caches that later graphs read."""

import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.compilation import context, untrusted_timings
from raycompile.torch_api.hook import Hook
from raycompile.tuning import gpu_lease
from raycompile.tuning.gpu_load import LoadWatch

gpu_load = LoadWatch()

# Inductor keeps its kernels in memory, and gives a later graph the same object for the same source.
_kernels: "weakref.WeakSet[CachingAutotuner]" = weakref.WeakSet()


def is_compiling() -> bool:
    """Otherwise a kernel is being tuned at its first launch, when its graph has already been saved."""
    return torch._guards.TracingContext.try_get() is not None


def note_kernel(kernel: CachingAutotuner) -> None:
    """This kernel's config was chosen by untrusted timings."""
    _kernels.add(kernel)
    kernel.save_cache_hook = None


def _load_kernel(
    original: Callable[..., Any], kernel: CachingAutotuner, *args: object, **kwargs: object
) -> Any:
    if kernel in _kernels:
        untrusted_timings.note_use()
    return original(kernel, *args, **kwargs)


def _time(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Inductor also times outside any decision of ours, for instance to choose whether to pad a matmul."""
    if (compilation := context.current()) is None or compilation.is_serial or not is_compiling():
        return original(*args, **kwargs)
    with gpu_lease.paused(compilation):
        ms = original(*args, **kwargs)
        is_disturbed = untrusted_timings.steps_may_be_running.get()
        if is_disturbed or (not torch.cuda.is_current_stream_capturing() and gpu_load.is_shared()):
            untrusted_timings.note_use()
    return ms


def _timings_file(original: Callable[[], Path]) -> Path:
    """Inductor reads and writes its timings of templates and padding here, for all processes on this machine.

    A process that has untrusted timings goes on in a file of its own. Whatever reads that is untrusted too.
    """
    shared = original()
    if context.current() is None or not untrusted_timings.uses():
        return shared
    untrusted_timings.note_use()
    return shared.with_name(f"{shared.name}.{os.getpid()}")


_TIMERS = "torch._inductor.runtime.benchmarking:"

HOOKS = [
    Hook("torch._inductor.runtime.triton_heuristics:CachingAutotuner.precompile", ("self",), _load_kernel),
    Hook(_TIMERS + "TritonBenchmarker.benchmark_gpu", ("self", "_callable"), _time),
    Hook(_TIMERS + "InductorBenchmarker.benchmark_gpu", ("self", "_callable"), _time),
    Hook("torch._inductor.codecache:CacheBase.get_local_cache_path", (), _timings_file),
]
