"""The futures that Inductor holds, and the errors that it expects from them."""

import abc
import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from raycompile.client.ticket import Build, BuildInProcessError
from raycompile.compilation.compilation import SERIAL, Compilation
from raycompile.compilation.context import bound
from raycompile.compilation.errors import inductor_error
from raycompile.report import activity
from raycompile.report.counters import counters

is_candidate_build: ContextVar[bool] = ContextVar("raycompile_is_tuning", default=False)
"""Whatever is built now is a tuning candidate, which the graph can do without."""


def building_candidates() -> contextlib.AbstractContextManager[None]:
    return bound(is_candidate_build, True)


def wait_for(compilation: Compilation, build: Build) -> str | None:
    """Block until the files are in place. Returns a reason if the caller must build them itself."""
    compilation.builds.promote([build])
    with activity.waiting("builds"):
        error = build.exception()
    if isinstance(error, BuildInProcessError):
        counters.warn_once(
            error.reason, f"building {build.request.job.name} in this process ({error.reason})"
        )
        return error.reason
    if error is not None:
        raise inductor_error(build, error)
    return None


def build_or_count(compilation: Compilation, start: Callable[[], Build]) -> None:
    """Get a library's files in place, or count why Inductor is about to build it here."""
    try:
        build = None if compilation.is_serial else start()
    except Exception as error:
        compilation.warn_or_raise_on_fallback(
            "cannot_be_sent", f"a library cannot be sent ({type(error).__name__}: {error})"
        )
        counters.add_local("cannot_be_sent")
    else:
        if (reason := SERIAL if build is None else wait_for(compilation, build)) is not None:
            counters.add_local(reason)


class PromotableFuture(Future[Any], abc.ABC):
    """Work that goes to the front of every queue once somebody waits for it."""

    what = "builds"
    """What a report calls the wait for it."""

    @abc.abstractmethod
    def promote(self) -> None: ...

    def result(self, timeout: float | None = None) -> Any:
        self.promote()
        with activity.waiting(self.what):
            return super().result(timeout)


class KernelFuture(PromotableFuture):
    """All the builds of one kernel. Resolves as stock's pool does, to ``(kernel, microseconds)``."""

    def __init__(
        self, compilation: Compilation, kernel: object, builds: Sequence[Build], configs: int = 1
    ) -> None:
        super().__init__()
        self._compilation = compilation
        self._kernel = kernel
        self._builds = builds
        self._configs = configs
        self._left = len(builds)
        self._counting = threading.Lock()
        if not builds:
            self.set_result((kernel, 0))
        for build in builds:
            build.add_done_callback(self._on_build)

    def promote(self) -> None:
        self._compilation.builds.promote(self._builds)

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
