"""Starts the build of a kernel in a config, by letting Inductor go as far as ``triton.compile``."""

import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import NamedTuple

from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.client.ticket import Build
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.context import bound
from raycompile.compilation.futures import is_candidate_build
from raycompile.jobs.protocol import Priority
from raycompile.kernels import triton_calls, triton_jobs
from raycompile.kernels.triton_calls import CompileCall
from raycompile.torch_api.types import TritonConfig

log = logging.getLogger(__name__)

before_compile: ContextVar[Callable[[CompileCall], None] | None] = ContextVar(
    "raycompile_before_compile", default=None
)


class Binary(NamedTuple):
    """One kernel in one config, built or on its way."""

    config: TritonConfig
    hash: str

    entry: str
    """Its folder in Triton's cache."""

    build: Build | None
    """None if Triton's cache has it already."""


class _Captured(BaseException):
    """Not an Exception, which Inductor would log as a failed build."""

    def __init__(self, call: CompileCall) -> None:
        self.call = call


def capture(call: CompileCall) -> None:
    raise _Captured(call)


def can_send(compilation: Compilation, kernel: CachingAutotuner) -> bool:
    is_ours = kernel.device_props.type in triton_calls.BACKENDS
    return is_ours and not compilation.is_serial and not triton_calls.is_being_debugged()


def start(
    compilation: Compilation, kernel: CachingAutotuner, config: TritonConfig, priority: Priority
) -> Binary:
    triton_jobs.choose_tools()
    try:
        with bound(before_compile, capture):
            kernel._precompile_config(config)
    except _Captured as captured:
        call = captured.call
    else:
        raise LookupError("Inductor did not call triton.compile")
    destination = call.destination()
    build = (
        None
        if call.is_cached()
        else compilation.builds.submit(triton_jobs.job(call), destination, priority, is_candidate_build.get())
    )
    return Binary(config, call.hash, destination.folder, build)


def start_all(
    compilation: Compilation, kernel: CachingAutotuner, configs: Iterable[TritonConfig], priority: Priority
) -> list[Binary]:
    """Start the builds that ``kernel`` lacks for these configs. Errors show when it is loaded."""
    binaries = []
    for config in configs if can_send(compilation, kernel) else ():
        try:
            binaries.append(start(compilation, kernel, config, priority))
        except Exception:
            log.debug("cannot make a job of %s", config, exc_info=True)
    return binaries
