"""Hooks that send C++ builds to the cluster. Inductor's own code names, caches and loads the libraries."""

import functools
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import codecache

from raycompile.client.ticket import Build
from raycompile.inductor import cpp_jobs, scope
from raycompile.inductor.futures import KernelFuture, is_tuning, wait_for
from raycompile.inductor.hook import Hook
from raycompile.inductor.session import SERIAL, Session
from raycompile.jobs.protocol import Priority
from raycompile.report.counters import counters

log = logging.getLogger(__name__)


def _start(session: Session, builders: Sequence[Any]) -> Build:
    # Inductor asks for a graph's libraries all together, just before it waits for them.
    return session.submit(*cpp_jobs.job(builders), Priority.AWAITED, is_tuning.get())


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
    if session is None or session.is_serial or not is_cpp:
        return original(cls, task)
    try:
        builds = [_start(session, task.args[1])]
    except Exception:  # It shows again on loading.
        log.debug("cannot make a job of a C++ build", exc_info=True)
        builds = []
    return KernelFuture(session, None, builds)


def _compile(original: Callable[..., None], lock_path: str, cpp_builders: Sequence[Any]) -> None:
    """Every library that Inductor loads passes through here."""
    session = scope.current()
    target = cpp_builders[-1].get_target_file_path()
    if session is not None and target.endswith(".so") and not os.path.exists(target):
        reason = SERIAL if session.is_serial else _fetch(session, cpp_builders)
        if reason is not None:
            counters.add_local(reason)
    original(lock_path, cpp_builders)


def _fetch(session: Session, builders: Sequence[Any]) -> str | None:
    try:
        build = _start(session, builders)
    except Exception as error:
        session.keep_here("cannot_be_sent", f"a C++ kernel cannot be sent ({type(error).__name__}: {error})")
        return "cannot_be_sent"
    return wait_for(session, build)


def _thread_pool(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """C++ candidates are built on these threads, which do not inherit our scope."""
    if (session := scope.current()) is None or session.is_serial:
        return original(*args, **kwargs)
    return original(session.settings.max_workers, initializer=_enter_tuning, initargs=(session,))


def _enter_tuning(session: Session) -> None:
    scope.enter_for_good(session)
    is_tuning.set(True)


_CODECACHE = "torch._inductor.codecache:"

HOOKS = [
    Hook(_CODECACHE + "_precompile_header", ("header",), _precompile_header),
    Hook(_CODECACHE + "_worker_compile_cpp", ("lock_path", "cpp_builders"), _compile),
    Hook("torch._inductor.async_compile:AsyncCompile.submit", ("cls", "task"), _submit),
    Hook("torch._inductor.select_algorithm:ThreadPoolExecutor", ("max_workers",), _thread_pool),
]
