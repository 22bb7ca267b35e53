"""Hooks that send C++ builds to the cluster. Inductor's own code names, caches and loads the libraries."""

import ast
import contextvars
import functools
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from torch._inductor import codecache
from torch._inductor.async_compile import AsyncCompile

from raycompile.client.ticket import Build
from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.context import bound
from raycompile.compilation.futures import KernelFuture, build_or_count, is_candidate_build
from raycompile.jobs.protocol import Priority
from raycompile.kernels import cpp_jobs, cpp_repair
from raycompile.torch_api.hook import Hook

log = logging.getLogger(__name__)

KERNEL_CALL = "async_compile.cpp_pybinding("

_name: contextvars.ContextVar[str] = contextvars.ContextVar("raycompile_kernel_name", default="")


def _start(compilation: Compilation, lock_path: str, builders: Sequence[Any]) -> Build:
    job, destination = cpp_jobs.job(builders)
    destination = replace(destination, inductor_lock=lock_path)
    return compilation.builds.submit(
        replace(job, name=_name.get() or job.name), destination, Priority.NEEDED, is_candidate_build.get()
    )


def _precompile_header(original: Callable[..., str], header: str, *args: object, **kwargs: object) -> str:
    """Stock spends seconds here, on a header that only the machine which builds can use."""
    compilation = context.current()
    if compilation is None or compilation.is_serial:
        return original(header, *args, **kwargs)
    return cpp_jobs.plain_header(header)


def _submit(original: Callable[..., Any], cls: Any, task: Any) -> Any:
    """Stock runs ``task`` on a thread, and again on loading, when it finds the library and does nothing."""
    compilation = context.current()
    is_cpp = isinstance(task, functools.partial) and task.func is codecache._worker_compile_cpp
    if compilation is None or compilation.is_serial:
        return original(cls, task)
    if not is_cpp:  # Its thread must have our compilation.
        return original(cls, functools.partial(contextvars.copy_context().run, task))
    try:
        builds = [_start(compilation, *task.args)]
    except Exception:  # Inductor repeats this step, and raises the error itself.
        log.debug("cannot make a job of a C++ build", exc_info=True)
        builds = []
    return KernelFuture(compilation, None, builds)


def _compile(original: Callable[..., None], lock_path: str, cpp_builders: Sequence[Any]) -> None:
    """Every library that Inductor loads passes through here, just before."""
    compilation = context.current()
    target = cpp_builders[-1].get_target_file_path()
    if compilation is not None and target.endswith(".so"):
        build_here = functools.partial(original, lock_path, cpp_builders)
        cpp_repair.about_to_load.set(cpp_repair.Library(target, lock_path, cpp_builders, build_here))
        if not os.path.exists(target):
            build_or_count(compilation, lambda: _start(compilation, lock_path, cpp_builders))
    original(lock_path, cpp_builders)


def _define_kernel(
    original: Callable[..., Any],
    wrapper: Any,
    kernel_name: str,
    kernel_body: str,
    *args: object,
    **kwargs: object,
) -> Any:
    """Stock starts no C++ build until the whole module is generated, and runs this call of it."""
    compilation = context.current()
    if compilation is not None and not compilation.is_serial and kernel_body.startswith(KERNEL_CALL):
        start_ahead(kernel_name, kernel_body)
    return original(wrapper, kernel_name, kernel_body, *args, **kwargs)


def start_ahead(name: str, call: str) -> None:
    """``call`` is the code that defines the kernel in the generated module."""
    try:
        arguments = ast.parse(call, mode="eval").body.args  # type: ignore[attr-defined]
        with bound(_name, name):
            codecache.CppPythonBindingsCodeCache.load_pybinding_async(
                *map(ast.literal_eval, arguments), submit_fn=AsyncCompile.submit
            )
    except Exception:  # Inductor repeats this step, and raises the error itself.
        log.debug("cannot start %s ahead", name, exc_info=True)


class _WidePool(ThreadPoolExecutor):
    """It asks for more threads than stock's pool would, so it makes do with those that it can get."""

    def _adjust_thread_count(self) -> None:
        try:
            super()._adjust_thread_count()
        except RuntimeError:  # The limit of `ulimit -u`.
            if not self._threads:
                raise


def _thread_pool(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """C++, CUDA and HIP candidates are built on these threads, which do not inherit our compilation."""
    if (compilation := context.current()) is None or compilation.is_serial:
        return original(*args, **kwargs)
    return _WidePool(
        compilation.settings.max_workers,
        initializer=_enter_tuning,
        initargs=(contextvars.copy_context(), compilation),
    )


def _enter_tuning(variables: contextvars.Context, compilation: Compilation) -> None:
    """Later versions of torch keep Inductor's options in context variables too."""
    for variable, value in variables.items():
        variable.set(value)
    context.enter_for_good(compilation)
    is_candidate_build.set(True)


_CODECACHE = "torch._inductor.codecache:"

HOOKS = [
    Hook(_CODECACHE + "_precompile_header", ("header",), _precompile_header),
    Hook(_CODECACHE + "_worker_compile_cpp", ("lock_path", "cpp_builders"), _compile),
    Hook(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_kernel",
        ("self", "kernel_name", "kernel_body"),
        _define_kernel,
    ),
    Hook("torch._inductor.async_compile:AsyncCompile.submit", ("cls", "task"), _submit),
    Hook("torch._inductor.select_algorithm:ThreadPoolExecutor", ("max_workers",), _thread_pool),
]
