"""Gets a hand-written kernel's binary into Triton's cache, where Triton's own code then finds it."""

import contextlib
import functools
import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from filelock import FileLock
from triton import knobs
from triton.runtime.jit import JITCallable

from raycompile.client.ticket import Build, BuildInProcessError, RejectedKernelError
from raycompile.compilation import marks
from raycompile.compilation.builds import Builds
from raycompile.compilation.store_client import StoreClient
from raycompile.jobs import archive
from raycompile.jobs.job import HandwrittenBuild, Job
from raycompile.jobs.places import Places
from raycompile.jobs.protocol import Priority
from raycompile.jobs.triton_hash import triton_hash
from raycompile.jobs.triton_program import describe
from raycompile.kernels import launcher_modules, triton_calls
from raycompile.kernels.triton_calls import CompileCall
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.report.write_recording import recorder
from raycompile.settings import Settings
from raycompile.system import machine

log = logging.getLogger(__name__)

# One small kernel builds in about this time, so a store that is still being opened gets no longer.
_STORE_START_S = 0.3
_LOCK_S = 60.0

_captured: ContextVar[list[CompileCall] | None] = ContextVar("raycompile_captured_calls", default=None)

calls_so_far: dict[str, CompileCall] = {}
"""By Triton's hash, which a loaded kernel keeps."""

_left_to_triton: dict[str, str] = {}
"""By Triton's hash: why the cluster has not built a config that is about to be timed."""


class Cluster:
    """What one miss needs of the client."""

    def __init__(self, settings: Settings, waits_for_store: bool) -> None:
        self.settings, self.store = settings, StoreClient(settings, False, _STORE_START_S)
        self.store.waits_for_start = (
            waits_for_store or bool(settings.patience_s) or settings.on_miss == "raise"
        )
        self.builds = Builds(settings, self.store, lambda: knobs.cache.dir)
        self.builds.client.open()  # Triton will hash its own library meanwhile.

    def submit(self, call: CompileCall, job: Job, is_candidate: bool) -> Build:
        return self.builds.submit(job, call.destination(), Priority.AWAITED, is_candidate)


def job_for(call: CompileCall) -> Job | None:
    """None if it cannot be sent."""
    source, options, places = call.source, call.options_to_send(), Places.here()
    options["extern_libs"] = [(name, places.shorten(path)) for name, path in options.get("extern_libs") or ()]
    arguments = source.fn, source.signature, source.constants, source.attrs
    try:
        program = describe((type(source), arguments, call.target, options))
    except Exception as error:  # A kernel's globals can be anything.
        forget_failed_hashes(error)
        log.debug("cannot send %s: %r", source.name, error)
        return None
    # Triton's hash of the tools and the options, with the digest in place of its own for the kernel.
    content = triton_hash(SimpleNamespace(hash=lambda: program.digest), call.target, call.options)
    tools = triton_calls.toolchain()
    return Job(tools.key(content), source.name, tools, HandwrittenBuild(program, call.hash))


def forget_failed_hashes(error: Exception) -> None:
    """Call this for any error that is not passed on.

    If Triton fails to hash a function, it keeps a placeholder, and from then on takes that for the hash. Its
    cache would then serve that function's old binary after an edit.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "cache_key" and isinstance(it := frame.f_locals.get("self"), JITCallable):
            it.hash = None


@contextlib.contextmanager
def capturing() -> Iterator[list[CompileCall]]:
    """Within the block, a kernel that is not loaded is not built. Its call is put into the list."""
    token = _captured.set(calls := list[CompileCall]())
    try:
        yield calls
    finally:
        _captured.reset(token)


def settle(call: CompileCall, build: Build) -> None:
    """Waits for the build. After a kernel's own error, Triton builds it again and raises that."""
    try:
        build.result()
    except RejectedKernelError:
        _left_to_triton[call.hash] = ""
    except BuildInProcessError as error:
        _left_to_triton[call.hash] = error.reason
    else:
        if not call.is_cached():
            call.adopt()


def compile_kernel(
    settings: Settings,
    original: Callable[..., Any],
    kernel: Any,
    key: str,
    signature: Any,
    device: int,
    constexprs: Any,
    options: Any,
    attrs: Any,
    *args: object,
    **kwargs: object,
) -> Any:
    """Triton calls this for a kernel that this process has not loaded with these arguments."""
    build_here = functools.partial(
        original, kernel, key, signature, device, constexprs, options, attrs, *args, **kwargs
    )
    target = kernel.device_caches[device][2]
    call = CompileCall(kernel.ASTSource(kernel, signature, constexprs, attrs), target, vars(options))
    calls_so_far[call.hash] = call
    if (captured := _captured.get()) is not None:
        captured.append(call)
        return None
    if target.backend not in triton_calls.BACKENDS or triton_calls.is_being_debugged():
        counters.add_local("triton_debugging" if target.backend in triton_calls.BACKENDS else "other_device")
        return build_here()
    if call.is_cached():
        return build_here()
    cluster = Cluster(settings, waits_for_store=False)
    with activity.compiling(kernel.__name__, settings), marks.noting_first_compile(settings, cluster.store):
        return _fetch_or_build(cluster, call, build_here)


def _fetch_or_build(cluster: Cluster, call: CompileCall, build_here: Callable[[], Any]) -> Any:
    if (job := job_for(call)) is None:
        counters.add_local("cannot_be_sent")
        return build_here()
    if call.hash not in _left_to_triton:
        if _is_worth_sending(cluster, job):
            with activity.waiting("builds"):
                settle(call, cluster.submit(call, job, is_candidate=False))
        else:
            _fetch(cluster, call, job)
        if call.is_cached():
            return build_here()
    reason = _left_to_triton.pop(call.hash, "single_config")
    with _locked(call):
        if call.is_cached():
            counters.add("deduplicated")
            return build_here()
        began, kernel = time.monotonic(), build_here()
    seconds = time.monotonic() - began
    counters.add_local(reason or "worker_failed")
    counters.add_time(job.name, seconds)
    recorder.add(
        "build", job.name, seconds, how="local", lane="this process", since_asked=seconds, batch_size=1
    )
    if files := {name: path.read_bytes() for name, path in call.cached_files().items()}:
        cluster.store.put("kernels", job.key, archive.with_cost(archive.pack(files), seconds))
    return kernel


def _is_worth_sending(cluster: Cluster, job: Job) -> bool:
    """A lone build ends no sooner on an actor. But the ranks of other nodes can then join it."""
    status = cluster.builds.client.status
    has_workers = status is not None and bool(status.workers.get(job.toolchain))
    return bool(cluster.settings.patience_s) or (has_workers and machine.has_other_ranks())


def _fetch(cluster: Cluster, call: CompileCall, job: Job) -> None:
    with contextlib.suppress(OSError, archive.ArchiveError):
        if (files := cluster.store.fetch("kernels", job.key)) is not None:
            archive.install(files, call.destination())
            counters.add("cache_hits")
            counters.add_avoided(archive.cost(files), is_graph=False)
            if not call.is_cached():
                call.adopt()


@contextlib.contextmanager
def _locked(call: CompileCall) -> Iterator[None]:
    """Processes that share Triton's cache folder build a kernel once between them."""
    with contextlib.ExitStack() as stack:
        # A timeout is an OSError too. Some network file systems have no locks.
        with contextlib.suppress(OSError, NotImplementedError):
            (path := Path(call.destination().lock)).parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path, timeout=_LOCK_S))
        yield


def build_launcher(settings: Settings, original: Callable[..., str], *args: Any, **kwargs: Any) -> str:
    store = Cluster(settings, waits_for_store=False).store
    return launcher_modules.fetch_or_build(store, original, *args, **kwargs)
