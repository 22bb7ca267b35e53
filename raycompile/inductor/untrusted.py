"""Keeps untrusted timings out of stored graphs, and out of the local caches from which they would get there.

A timing is untrusted if another process was using the GPU, or if a candidate of its decision crashed. The
graph that is being compiled uses it all the same, and is then not stored.
"""

import os
import weakref
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from raycompile.inductor import scope
from raycompile.inductor.hook import Hook
from raycompile.workers.gpu_load import LoadWatch

gpu_load = LoadWatch()

# By Inductor's cache folder: how often a compile has used an untrusted timing.
_uses: Counter[str] = Counter()

# Inductor keeps its kernels in memory, and gives a later graph the same object for the same source.
_kernels: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_compiling() -> bool:
    """Otherwise a kernel is being tuned at its first launch, when its graph has already been saved."""
    return torch._guards.TracingContext.try_get() is not None


def note_use() -> None:
    _uses[cache_dir()] += 1


def uses() -> int:
    """A graph is fit for the store if this stays the same during its compile."""
    return _uses[cache_dir()]


def note_kernel(kernel: Any) -> None:
    """This kernel's config was chosen by untrusted timings."""
    _kernels.add(kernel)
    kernel.save_cache_hook = None


def _load_kernel(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    if kernel in _kernels:
        note_use()
    return original(kernel, *args, **kwargs)


def _time(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Inductor also times outside any decision of ours, for instance to choose whether to pad a matmul."""
    if (session := scope.current()) is None or session.is_serial or not is_compiling():
        return original(*args, **kwargs)
    with session.gpu_held():
        ms = original(*args, **kwargs)
        if not torch.cuda.is_current_stream_capturing() and gpu_load.is_shared():
            note_use()
    return ms


def _timings_file(original: Callable[[], Path]) -> Path:
    """Inductor reads and writes its timings of templates and padding here, for all processes on this machine.

    A process that has untrusted timings goes on in a file of its own. Whatever reads that is untrusted too.
    """
    shared = original()
    if scope.current() is None or not uses():
        return shared
    note_use()
    return shared.with_name(f"{shared.name}.{os.getpid()}")


_TIMERS = "torch._inductor.runtime.benchmarking:"

HOOKS = [
    Hook("torch._inductor.runtime.triton_heuristics:CachingAutotuner.precompile", ("self",), _load_kernel),
    Hook(_TIMERS + "TritonBenchmarker.benchmark_gpu", ("self", "_callable"), _time),
    Hook(_TIMERS + "InductorBenchmarker.benchmark_gpu", ("self", "_callable"), _time),
    Hook("torch._inductor.codecache:CacheBase.get_local_cache_path", (), _timings_file),
]
