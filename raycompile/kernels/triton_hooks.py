"""Hooks that send Triton builds to the cluster.

Inductor's own code picks each kernel's configs and loads the binaries. We only see to it that
``triton.compile`` finds every build in Triton's cache.
"""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.compilation import context
from raycompile.compilation.compilation import SERIAL, Compilation
from raycompile.compilation.context import bound
from raycompile.compilation.futures import KernelFuture, PromotableFuture, is_candidate_build, wait_for
from raycompile.jobs.protocol import Priority
from raycompile.kernels import halved_blocks, triton_builds, triton_calls, triton_jobs
from raycompile.kernels.triton_builds import before_compile, capture
from raycompile.kernels.triton_calls import CompileCall
from raycompile.report.counters import counters
from raycompile.torch_api.hook import Hook

# A first launch tunes outside any compilation. A mark on the kernel itself would end up in Inductor's caches.
_owners: "weakref.WeakKeyDictionary[CachingAutotuner, Compilation]" = weakref.WeakKeyDictionary()

_pool: ContextVar["_Pool | None"] = ContextVar("raycompile_pool", default=None)


def owner(kernel: CachingAutotuner) -> Compilation | None:
    """The current compilation, or else the one in which this kernel was last seen."""
    if (compilation := context.current()) is not None:
        _owners[kernel] = compilation
    return compilation or _owners.get(kernel)


def submit_kernel(compilation: Compilation, kernel: CachingAutotuner) -> KernelFuture:
    configs = kernel.configs or ()
    binaries = triton_builds.start_all(compilation, kernel, configs, Priority.NEEDED)
    halved_blocks.watch(compilation, kernel, binaries)
    builds = [it.build for it in binaries if it.build is not None]
    return KernelFuture(compilation, kernel, builds, len(configs))


submitter: ContextVar[Callable[[Compilation, Any], PromotableFuture]] = ContextVar(
    "raycompile_submitter", default=submit_kernel
)


def _fetch(compilation: Compilation, call: CompileCall) -> None:
    """Get this build into Triton's cache, or count why Triton is about to do it here."""
    try:
        if call.is_cached() and not triton_calls.is_being_debugged():
            return
        reason = (
            SERIAL
            if compilation.is_serial
            else "triton_debugging"
            if triton_calls.is_being_debugged()
            else None
        )
        job, destination = (None, None) if reason else (triton_jobs.job(call), call.destination())
    except Exception as error:
        reason, job, destination = "cannot_be_sent", None, None
        compilation.warn_or_raise_on_fallback(
            reason, f"{call.source.name} cannot be sent ({type(error).__name__}: {error})"
        )
    if job is not None and destination is not None:
        reason = wait_for(
            compilation,
            compilation.builds.submit(job, destination, Priority.AWAITED, is_candidate_build.get()),
        )
        if reason is None and not call.is_cached():
            call.adopt()
            if not call.is_cached():
                reason = "result_not_found"
                compilation.warn_or_raise_on_fallback(
                    reason, f"Triton does not find the files that were built for {job.name}"
                )
    if reason is not None:
        counters.add_local(reason)


class _Pool:
    """Stands in for stock's pool during one call of ``AsyncCompile.triton``."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self.stock: Callable[[], Any]

    def submit(self, work: Any, load_kernel: Callable[[], Any], *args: object) -> Future[Any]:
        try:
            kernel = load_kernel()
        except Exception as error:  # Stock reports this through the future too.
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        if isinstance(kernel, CachingAutotuner) and kernel.device_props.type in triton_calls.BACKENDS:
            return submitter.get()(self._compilation, kernel)
        self._compilation.warn_or_raise_on_fallback(
            "other_device", "raycompile builds Triton kernels only for CUDA and ROCm"
        )
        counters.add_local("other_device")
        with bound(_pool, None):
            return self.stock().submit(work, load_kernel, *args)  # type: ignore[no-any-return]


def _async_triton(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Stock still caches the kernel and makes its LambdaFuture, around the future from our pool."""
    compilation = context.current()
    with bound(_pool, None if compilation is None else _Pool(compilation)):
        return original(*args, **kwargs)


def _get_pool(original: Callable[..., Any], *args: object) -> Any:
    if (pool := _pool.get()) is None:
        return original(*args)
    pool.stock = functools.partial(original, *args)
    return pool


def _new_kernel(
    original: Callable[..., None], kernel: CachingAutotuner, *args: object, **kwargs: object
) -> None:
    """Some kernels are made in our compilation and first built on another thread."""
    original(kernel, *args, **kwargs)
    owner(kernel)


def _precompile_configs(original: Callable[[Any], None], kernel: CachingAutotuner) -> None:
    """Every kernel passes through here as it is loaded. It builds the configs one after another."""
    halved_blocks.start_for_those_built()
    compilation = owner(kernel)
    if compilation is not None and not kernel.compile_results and len(kernel.configs or ()) > 1:
        triton_builds.start_all(compilation, kernel, kernel.configs, Priority.AWAITED)
    original(kernel)


def _precompile_config(
    original: Callable[..., Any], kernel: CachingAutotuner, *args: object, **kwargs: object
) -> Any:
    """Every build in this process passes through here, and calls ``triton.compile`` once."""
    compilation = owner(kernel)
    if (
        compilation is None
        or before_compile.get() is capture
        or kernel.device_props.type not in triton_calls.BACKENDS
    ):
        return original(kernel, *args, **kwargs)
    triton_jobs.choose_tools()
    with bound(before_compile, functools.partial(_fetch, compilation)):
        return original(kernel, *args, **kwargs)


def _triton_compile(
    original: Callable[..., Any],
    src: Any,
    target: Any = None,
    options: Any = None,
    *args: object,
    **kwargs: object,
) -> Any:
    if (before := before_compile.get()) is not None:
        before(CompileCall(src, target, options or {}))
    return original(src, target, options, *args, **kwargs)


_ASYNC = "torch._inductor.async_compile:AsyncCompile."
_AUTOTUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner."

HOOKS = [
    Hook(_ASYNC + "triton", ("self", "kernel_name", "source_code"), _async_triton),
    Hook(_ASYNC + "process_pool", (), _get_pool),
    Hook(_ASYNC + "get_worker_pool", ("cls",), _get_pool, is_optional=True),
    Hook(_AUTOTUNER + "__init__", ("self",), _new_kernel),
    Hook(_AUTOTUNER + "_precompile_worker", ("self",), _precompile_configs),
    Hook(_AUTOTUNER + "_precompile_config", ("self", "cfg"), _precompile_config),
    Hook("triton:compile", ("src", "target", "options"), _triton_compile),
]
