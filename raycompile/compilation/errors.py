"""Turns a build's failure into the error that Inductor expects from its own builds."""

import contextlib
import shlex
from collections.abc import Iterator

from torch._inductor.compile_worker.subproc_pool import SubprocException
from torch._inductor.exc import CppCompileError, CUDACompileError

from raycompile.client.ticket import Build, RejectedKernelError
from raycompile.errors import ClusterUnavailableError, CompileTimeoutError, WorkerCrashError
from raycompile.report.counters import counters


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
    kind = CppCompileError if build.request.job.name.startswith("cpp_") else CUDACompileError
    return kind(command, output)  # type: ignore[no-any-return]


def inductor_error(build: Build, error: BaseException) -> BaseException:
    """``error`` in the form that stock's own builds give it."""
    request = build.request
    if isinstance(error, RejectedKernelError):
        outcome = error.outcome
        if outcome.error_type == "CppCompileError":
            command, _, output = outcome.detail.partition("\n")
            return _compile_error(build, shlex.split(command), output)
        details = f"On node {outcome.host}:\n{outcome.detail}"
        if outcome.error_type == "PTXASError":
            from triton.runtime.errors import PTXASError

            return PTXASError(details)  # type: ignore[no-any-return]
        return SubprocException(details, request.job.name)  # type: ignore[no-any-return]
    if request.is_candidate:
        is_timeout = isinstance(error, CompileTimeoutError)
        if isinstance(error, ClusterUnavailableError) or (
            is_timeout and request.settings.on_timeout == "raise"
        ):
            return StopTuning(error)
        if is_timeout or isinstance(error, WorkerCrashError):
            counters.warn_once(request.job.key, f"skipping a tuning candidate. {error}")
            if request.job.toolchain.kind == "cpp":  # Inductor skips a library only for an error of its own.
                return _compile_error(build, [], str(error))
    return error
