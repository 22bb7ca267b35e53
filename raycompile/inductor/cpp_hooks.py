"""Hooks that send C++ builds to the cluster. Inductor's own code names, caches and loads the libraries."""

import ast
import contextlib
import contextvars
import functools
import logging
import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from torch._inductor import codecache
from torch._inductor.async_compile import AsyncCompile

from raycompile.client.ticket import Build
from raycompile.inductor import cpp_jobs, scope
from raycompile.inductor.futures import KernelFuture, build_or_count, is_tuning
from raycompile.inductor.hook import Hook
from raycompile.inductor.scope import holding
from raycompile.inductor.session import Session
from raycompile.jobs import archive
from raycompile.jobs.protocol import Priority
from raycompile.report.counters import counters

log = logging.getLogger(__name__)

_REPAIR_WAIT_S = 600.0  # As long as Inductor waits for its own locks.


class _Library(NamedTuple):
    path: str
    lock_path: str
    builders: Sequence[Any]

    build_here: Callable[[], None]
    """Builds whatever is missing."""

    def remove(self) -> None:
        for builder in self.builders:
            Path(builder.get_target_file_path()).unlink(missing_ok=True)


_library: contextvars.ContextVar[_Library | None] = contextvars.ContextVar("raycompile_library", default=None)
_name: contextvars.ContextVar[str] = contextvars.ContextVar("raycompile_kernel_name", default="")


def _start(session: Session, lock_path: str, builders: Sequence[Any]) -> Build:
    job, destination = cpp_jobs.job(builders)
    destination = replace(destination, inductor_lock=lock_path)
    return session.submit(
        replace(job, name=_name.get() or job.name), destination, Priority.NEEDED, is_tuning.get()
    )


def _precompile_header(original: Callable[..., str], header: str, *args: Any, **kwargs: Any) -> str:
    """Stock spends seconds here, on a header that only the machine which builds can use."""
    session = scope.current()
    if session is None or session.is_serial:
        return original(header, *args, **kwargs)
    return cpp_jobs.plain_header(header)


def _submit(original: Callable[..., Any], cls: Any, task: Any) -> Any:
    """Stock runs ``task`` on a thread, and again on loading, when it finds the library and does nothing."""
    session = scope.current()
    is_cpp = isinstance(task, functools.partial) and task.func is codecache._worker_compile_cpp
    if session is None or session.is_serial:
        return original(cls, task)
    if not is_cpp:  # Its thread must have our scope.
        return original(cls, functools.partial(contextvars.copy_context().run, task))
    try:
        builds = [_start(session, *task.args)]
    except Exception:  # It shows again on loading.
        log.debug("cannot make a job of a C++ build", exc_info=True)
        builds = []
    return KernelFuture(session, None, builds)


def _compile(original: Callable[..., None], lock_path: str, cpp_builders: Sequence[Any]) -> None:
    """Every library that Inductor loads passes through here, just before."""
    session = scope.current()
    target = cpp_builders[-1].get_target_file_path()
    if session is not None and target.endswith(".so"):
        build_here = functools.partial(original, lock_path, cpp_builders)
        _library.set(_Library(target, lock_path, cpp_builders, build_here))
        if not os.path.exists(target):
            build_or_count(session, lambda: _start(session, lock_path, cpp_builders))
    original(lock_path, cpp_builders)


def _load(original: Callable[..., Any], cls: Any, path: str, key: str) -> Any:
    """Stock trusts any file that exists. We replace one that does not load, in the store too."""
    session, library = scope.current(), _library.get()
    if session is None or session.is_serial or library is None or library.path != path:
        return original(cls, path, key)

    def load() -> Any:
        return original(cls, _if_whole(path), key)

    try:
        return load()
    except (ImportError, OSError) as error:
        counters.warn_once("did_not_load", f"building a library again, because it does not load: {error}")
    # Ranks that share a cache folder all meet the same file, and one of them repairs it.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(TimeoutError):  # That rank is stuck, so this one repairs the file too.
            stack.enter_context(FileLock(f"{path}.repair", timeout=_REPAIR_WAIT_S))
        with contextlib.suppress(ImportError, OSError):
            return load()
        return _repair(session, library, load)


def _repair(session: Session, library: _Library, load: Callable[[], Any]) -> Any:
    job, destination = cpp_jobs.job(library.builders)
    destination = replace(destination, inductor_lock=library.lock_path)
    library.remove()
    build_or_count(session, lambda: session.submit(job, destination, Priority.AWAITED, False, afresh=True))
    library.build_here()
    try:
        loaded = load()
    except (ImportError, OSError) as error:
        session.keep_here("did_not_load", f"what the cluster builds for {job.name} does not load: {error}")
        counters.add_local("did_not_load")
        library.remove()
        library.build_here()
        loaded = load()
    with contextlib.suppress(OSError):
        files = {name: Path(destination.folder, local).read_bytes() for name, local in destination.names}
        session.keep("kernels", job.key, archive.pack(files), replace=True)
    return loaded


def _if_whole(path: str) -> str:
    """Loading a library that was cut short ends the process. Its table of sections comes last."""
    with open(path, "rb") as file:
        start, size = file.read(64), os.fstat(file.fileno()).st_size
    if start[:6] == b"\x7fELF\x02\x01" and len(start) == 64:
        offset, entry_size, entries = struct.unpack_from("<Q10xHH", start, 40)
        if size < offset + entry_size * entries:
            raise OSError(f"{path} is cut short")
    return path


def _define_kernel(
    original: Callable[..., Any], wrapper: Any, kernel_name: str, kernel_body: str, *args: Any, **kwargs: Any
) -> Any:
    """Stock starts no C++ build until the whole module is generated, and runs this call of it."""
    session = scope.current()
    if (
        session is not None
        and not session.is_serial
        and kernel_body.startswith("async_compile.cpp_pybinding(")
    ):
        try:
            call: Any = ast.parse(kernel_body, mode="eval").body
            with holding(_name, kernel_name):
                codecache.CppPythonBindingsCodeCache.load_pybinding_async(
                    *map(ast.literal_eval, call.args), submit_fn=AsyncCompile.submit
                )
        except Exception:  # Inductor meets it again.
            log.debug("cannot start %s ahead", kernel_name, exc_info=True)
    return original(wrapper, kernel_name, kernel_body, *args, **kwargs)


class _WidePool(ThreadPoolExecutor):
    """It asks for more threads than stock's pool would, so it makes do with those that it can get."""

    def _adjust_thread_count(self) -> None:
        try:
            super()._adjust_thread_count()
        except RuntimeError:  # The limit of `ulimit -u`.
            if not self._threads:
                raise


def _thread_pool(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """C++, CUDA and HIP candidates are built on these threads, which do not inherit our scope."""
    if (session := scope.current()) is None or session.is_serial:
        return original(*args, **kwargs)
    return _WidePool(
        session.settings.max_workers,
        initializer=_enter_tuning,
        initargs=(contextvars.copy_context(), session),
    )


def _enter_tuning(context: contextvars.Context, session: Session) -> None:
    """Later versions of torch keep Inductor's options in context variables too."""
    for variable, value in context.items():
        variable.set(value)
    scope.enter_for_good(session)
    is_tuning.set(True)


_CODECACHE = "torch._inductor.codecache:"

HOOKS = [
    Hook(_CODECACHE + "_precompile_header", ("header",), _precompile_header),
    Hook(_CODECACHE + "_worker_compile_cpp", ("lock_path", "cpp_builders"), _compile),
    Hook(_CODECACHE + "CppCodeCache._load_library", ("cls", "path", "key"), _load),
    Hook(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_kernel",
        ("self", "kernel_name", "kernel_body"),
        _define_kernel,
    ),
    Hook("torch._inductor.async_compile:AsyncCompile.submit", ("cls", "task"), _submit),
    Hook("torch._inductor.select_algorithm:ThreadPoolExecutor", ("max_workers",), _thread_pool),
]
