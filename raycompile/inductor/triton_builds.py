"""Starts the build of a kernel in a config, by letting Inductor go as far as ``triton.compile``."""

import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple

from raycompile.client.ticket import Build
from raycompile.inductor import triton_jobs
from raycompile.inductor.futures import is_tuning
from raycompile.inductor.scope import holding
from raycompile.inductor.session import Session
from raycompile.inductor.triton_jobs import Call
from raycompile.jobs.protocol import Priority

log = logging.getLogger(__name__)

before_compile: ContextVar[Callable[[Call], None] | None] = ContextVar(
    "raycompile_before_compile", default=None
)


class Candidate(NamedTuple):
    hash: str

    entry: str
    """Its folder in Triton's cache."""

    build: Build | None
    """None if it is there already."""


class _Captured(BaseException):
    """Not an Exception, which Inductor would log as a failed build."""

    def __init__(self, call: Call) -> None:
        self.call = call


def capture(call: Call) -> None:
    raise _Captured(call)


def can_send(session: Session, kernel: Any) -> bool:
    is_ours = kernel.device_props.type in triton_jobs.BACKENDS
    return is_ours and not session.is_serial and not triton_jobs.is_being_debugged()


def start(session: Session, kernel: Any, config: Any, priority: Priority) -> Candidate:
    triton_jobs.choose_tools()
    try:
        with holding(before_compile, capture):
            kernel._precompile_config(config)
    except _Captured as captured:
        call = captured.call
    else:
        raise LookupError("Inductor did not call triton.compile")
    destination = call.destination()
    build = None if call.is_cached() else session.submit(call.job(), destination, priority, is_tuning.get())
    return Candidate(call.hash, destination.folder, build)


def start_all(session: Session, kernel: Any, configs: Iterable[Any], priority: Priority) -> list[Build]:
    """Start the builds that ``kernel`` lacks for these configs. Errors show when it is loaded."""
    builds = []
    for config in configs if can_send(session, kernel) else ():
        try:
            builds.append(start(session, kernel, config, priority).build)
        except Exception:
            log.debug("cannot make a job of %s", config, exc_info=True)
    return [build for build in builds if build is not None]
