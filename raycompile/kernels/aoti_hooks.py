"""Hooks that send AOTInductor's C++ to the cluster. Its Triton kernels go the usual way.

It compiles a wrapper and the CPU's kernels, each to an object file, and these two are built side by side. The
weights' object file and the linking stay here, since weights never travel.
"""

import contextlib
import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from raycompile.compilation import context
from raycompile.compilation.futures import build_or_count
from raycompile.jobs.protocol import Priority
from raycompile.kernels import cpp_jobs
from raycompile.report.counters import counters
from raycompile.torch_api.hook import Hook

_GENERATED = (".wrapper.o", ".kernel.o")

# For each build that has been sent: a function that returns once its file is there.
_unfinished: ContextVar[list[Callable[[], None]] | None] = ContextVar("raycompile_aoti", default=None)


def _compile(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    with context.bound(_unfinished, []):
        library = original(*args, **kwargs)
        _finish()
    return library


def _finish() -> None:
    while unfinished := _unfinished.get():
        unfinished.pop(0)()


def _build(original: Callable[[Any], None], builder: Any) -> None:
    unfinished, compilation = _unfinished.get(), context.current()
    if unfinished is None or compilation is None:
        return original(builder)
    if not (target := builder.get_target_file_path()).endswith(_GENERATED):
        _finish()
        counters.add_reason("aoti_weights_and_linking")
        return original(builder)

    @functools.cache
    def start() -> Any:
        return compilation.builds.submit(*cpp_jobs.job([builder]), Priority.NEEDED, is_candidate=False)

    def finish() -> None:
        build_or_count(compilation, start)
        if not os.path.exists(target):
            original(builder)

    Path(target).unlink(missing_ok=True)  # Its name does not cover the options that it was built with.
    unfinished.append(finish)
    if not compilation.is_serial:
        with contextlib.suppress(Exception):  # ``finish`` tries again, and counts the failure.
            start()
    return None


HOOKS = [
    Hook("torch._inductor.codecache:AotCodeCompiler.compile", ("cls", "graph"), _compile),
    Hook("torch._inductor.cpp_builder:CppBuilder.build", ("self",), _build),
]
