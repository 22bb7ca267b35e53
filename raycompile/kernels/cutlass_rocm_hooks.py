"""Hooks that send the nvcc and HIP builds of CUTLASS and Composable Kernel to the cluster.

Inductor's own code then finds the output, and skips its build. It never sees a failure of ours, which it
would save to disk and believe ever after.
"""

import logging
import math
import os
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._inductor import codecache

from raycompile.client.ticket import Build
from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.futures import build_or_count, building_candidates, is_candidate_build, wait_for
from raycompile.jobs.protocol import Priority
from raycompile.kernels import cpp_jobs
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.types import ChoiceCaller

log = logging.getLogger(__name__)


def _output(cache: Any, source: str, extension: str) -> tuple[str, str]:
    _, path = cache.write(source, extension)
    return path, path.removesuffix(cache._SOURCE_CODE_SUFFIX) + extension


def _is_missing(cache: Any, source: str, extension: str) -> bool:
    _, output = _output(cache, source, extension)
    return not os.path.exists(output) and not os.path.exists(codecache.binary_error_path(output))


def _start(
    compilation: Compilation, cache: Any, source: str, extension: str, extra_args: Any = None
) -> Build:
    path, output = _output(cache, source, extension)
    if cache is codecache.CUDACodeCache:
        command = shlex.split(cache._compile_command([path], output, extension, extra_args))
        made = cpp_jobs.gpu_job("cuda", _without_libraries(command), source)
    else:
        command = shlex.split(codecache.rocm_compile_command([path], output, extension, extra_args))
        made = cpp_jobs.gpu_job("hip", [part for word in command for part in _for_these_gpus(word)], source)
    job, destination = made
    key = os.path.basename(path).partition(".")[0]  # Inductor names the source and its lock by one key.
    lock = os.path.join(codecache.get_lock_dir(), f"{key}.lock")
    return compilation.builds.submit(
        job, replace(destination, inductor_lock=lock), Priority.SLOW, is_candidate_build.get()
    )


def _without_libraries(command: Sequence[str]) -> list[str]:
    """A node need not have this machine's CUDA libraries: Inductor links the object file here."""
    return [word for word in command if not word.startswith(("-L", "-lcuda", "-l:", "-Xlinker", "-rpath="))]


def _for_these_gpus(word: str) -> list[str]:
    if word != "--offload-arch=native":
        return [word]
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    if not (names := sorted({gpu.gcnArchName.partition(":")[0] for gpu in gpus})):
        raise LookupError("there is no GPU here to take the architecture from; set the option rocm.arch")
    return [f"--offload-arch={name}" for name in names]


def _slow_part(cache: Any) -> str:
    return "o" if cache is codecache.CUDACodeCache else "so"


def _start_ahead(compilation: Compilation, cache: Any, source: str) -> Iterable[Build]:
    try:
        if _is_missing(cache, source, _slow_part(cache)):
            return [_start(compilation, cache, source, _slow_part(cache))]
    except Exception:  # Inductor repeats this step, and raises the error itself.
        log.debug("cannot make a job of a GPU library", exc_info=True)
    return []


def _compile(
    original: Callable[..., Any], cls: Any, source_code: str, dst_file_ext: str, extra_args: Any = None
) -> Any:
    compilation = context.current()
    is_ours = cls is codecache.ROCmCodeCache or (cls is codecache.CUDACodeCache and dst_file_ext == "o")
    if (
        compilation is not None
        and is_ours
        and dst_file_ext != "exe"
        and _is_missing(cls, source_code, dst_file_ext)
    ):
        build_or_count(compilation, lambda: _start(compilation, cls, source_code, dst_file_ext, extra_args))
    return original(cls, source_code, dst_file_ext, extra_args)


def _loader(cache_name: str) -> Callable[..., Any]:
    def load(
        original: Callable[..., Any], compiler: Any, source_code: str, *args: object, **kwargs: object
    ) -> Any:
        """Stock waits for these on no more threads than this machine has cores."""
        if (compilation := context.current()) is not None and not compilation.is_serial:
            _start_ahead(compilation, getattr(codecache, cache_name), source_code)
        return original(compiler, source_code, *args, **kwargs)

    return load


def _make_benchmark_fn(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """On Python 3.11.0 to 3.11.8 stock has started no candidate yet, and would build each as it times it."""
    time_them = original(*args, **kwargs)
    if (compilation := context.current()) is None or compilation.is_serial:
        return time_them

    def build_and_time(choices: Sequence[ChoiceCaller]) -> Any:
        with building_candidates():
            builds = {choice: build for choice in choices for build in _start_candidate(compilation, choice)}
        compilation.builds.promote(builds.values())
        failed = {}
        for choice, build in builds.items():
            try:
                wait_for(compilation, build)
            except Exception as error:  # Stock's tuning process would build it again, with no time limit.
                log.warning("raycompile: %s does not build: %s", choice.name, error)
                failed[choice] = math.inf
        if not failed:
            return time_them(choices)
        left = [choice for choice in choices if choice not in failed]
        return failed | (time_them(left) if left else {})

    return build_and_time


def _start_candidate(compilation: Compilation, choice: ChoiceCaller) -> Iterable[Build]:
    if type(choice).__name__ == "ROCmTemplateCaller":
        return _start_ahead(compilation, codecache.ROCmCodeCache, choice.bmreq.source_code)
    if type(choice).__name__ == "CUTLASSTemplateCaller" and choice.layout.device.type == "cuda":
        return _start_ahead(compilation, codecache.CUDACodeCache, choice.bmreq.source_code)
    return []


_COMPILE = ("cls", "source_code", "dst_file_ext", "extra_args")
_ASYNC = "torch._inductor.async_compile:AsyncCompile."

HOOKS = [
    Hook("torch._inductor.codecache:CUTLASSCodeCache.compile", _COMPILE, _compile),
    Hook("torch._inductor.codecache:ROCmCodeCache.compile", _COMPILE, _compile),
    Hook(_ASYNC + "cuda", ("self", "source_code"), _loader("CUDACodeCache")),
    Hook(_ASYNC + "rocm", ("self", "source_code"), _loader("ROCmCodeCache")),
    Hook(
        "torch._inductor.select_algorithm:AlgorithmSelectorCache.make_benchmark_fn",
        ("cls", "choices"),
        _make_benchmark_fn,
    ),
]
