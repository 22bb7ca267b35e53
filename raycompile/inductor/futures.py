"""The futures that Inductor holds, and the errors that it expects from them."""

import abc
import contextlib
import shlex
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from torch._inductor.compile_worker.subproc_pool import SubprocException
from torch._inductor.exc import CppCompileError, CUDACompileError

from raycompile.client.ticket import Build, BuildInProcessError, RejectedKernelError
from raycompile.errors import ClusterUnavailableError, CompileTimeoutError, WorkerCrashError
from raycompile.inductor.scope import holding
from raycompile.inductor.session import SERIAL, Session
from raycompile.report import activity
from raycompile.report.counters import counters

is_tuning: ContextVar[bool] = ContextVar("raycompile_is_tuning", default=False)
"""Whatever is built now is a candidate, which the graph can do without."""


def tuning() -> contextlib.AbstractContextManager[None]:
    return holding(is_tuning, True)


class StopTuning(BaseException):
    """Carries an error past Inductor's tuners, which take any Exception to mean a bad candidate."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


@contextlib.contextmanager
def tuning_may_stop() -> Iterator[None]:
    try:
        yield
    except StopTuning as stop:
        raise stop.error from None


def _compile_error(build: Build, command: list[str], output: str) -> BaseException:
    kind = CppCompileError if build.order.job.name.startswith("cpp_") else CUDACompileError
    return kind(command, output)  # type: ignore[no-any-return]


def inductor_error(build: Build, error: BaseException) -> BaseException:
    """``error`` in the form that stock's own builds give it."""
    order = build.order
    if isinstance(error, RejectedKernelError):
        outcome = error.outcome
        if outcome.error_type == "CppCompileError":
            command, _, output = outcome.detail.partition("\n")
            return _compile_error(build, shlex.split(command), output)
        details = f"On node {outcome.host}:\n{outcome.detail}"
        if outcome.error_type == "PTXASError":
            from triton.runtime.errors import PTXASError

            return PTXASError(details)  # type: ignore[no-any-return]
        return SubprocException(details, order.job.name)  # type: ignore[no-any-return]
    if order.is_candidate:
        is_timeout = isinstance(error, CompileTimeoutError)
        if isinstance(error, ClusterUnavailableError) or (
            is_timeout and order.settings.on_timeout == "raise"
        ):
            return StopTuning(error)
        if is_timeout or isinstance(error, WorkerCrashError):
            counters.warn_once(order.job.key, f"skipping a tuning candidate. {error}")
            if order.job.toolchain.kind == "cpp":  # Inductor skips a library only for an error of its own.
                return _compile_error(build, [], str(error))
    return error


def wait_for(session: Session, build: Build) -> str | None:
    """Block until the files are in place. Returns a reason if the caller must build them itself."""
    session.hurry([build])
    with activity.waiting("builds"):
        error = build.exception()
    if isinstance(error, BuildInProcessError):
        counters.warn_once(error.reason, f"building {build.order.job.name} in this process ({error.reason})")
        return error.reason
    if error is not None:
        raise inductor_error(build, error)
    return None


def build_or_count(session: Session, start: Callable[[], Build]) -> None:
    """Get a library's files in place, or count why Inductor is about to build it here."""
    try:
        build = None if session.is_serial else start()
    except Exception as error:
        session.keep_here("cannot_be_sent", f"a library cannot be sent ({type(error).__name__}: {error})")
        counters.add_local("cannot_be_sent")
    else:
        if (reason := SERIAL if build is None else wait_for(session, build)) is not None:
            counters.add_local(reason)


class HurriedFuture(Future[Any], abc.ABC):
    """Work that goes to the front of every queue once somebody waits for it."""

    what = "builds"

    @abc.abstractmethod
    def hurry(self) -> None: ...

    def result(self, timeout: float | None = None) -> Any:
        self.hurry()
        with activity.waiting(self.what):
            return super().result(timeout)


class KernelFuture(HurriedFuture):
    """All the builds of one kernel. Resolves as stock's pool does, to ``(kernel, microseconds)``."""

    def __init__(self, session: Session, kernel: Any, builds: Sequence[Build], configs: int = 1) -> None:
        super().__init__()
        self._session = session
        self._kernel = kernel
        self._builds = builds
        self._configs = configs
        self._left = len(builds)
        self._counting = threading.Lock()
        if not builds:
            self.set_result((kernel, 0))
        for build in builds:
            build.add_done_callback(self._on_build)

    def hurry(self) -> None:
        self._session.hurry(self._builds)

    def _on_build(self, _build: Future[float]) -> None:
        with self._counting:
            self._left -= 1
            if self._left:
                return
        # What was cancelled, or must be built in this process, is built when Inductor loads the kernel.
        ended = [(build, build.exception()) for build in self._builds if not build.cancelled()]
        errors = [
            inductor_error(build, error)
            for build, error in ended
            if error is not None and not isinstance(error, BuildInProcessError)
        ]
        # Inductor drops a config that ptxas refuses, as long as another is left.
        fatal = [
            error for error in errors if type(error).__name__ != "PTXASError" or len(errors) == self._configs
        ]
        if fatal:
            self.set_exception(fatal[0])
        else:
            seconds = sum(build.result() for build, error in ended if error is None)
            self.set_result((self._kernel, int(seconds * 1e6)))
