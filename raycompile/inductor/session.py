"""One stretch of compiling: its settings, and its way to the client."""

import os
from collections.abc import Iterable
from concurrent.futures import Future

from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from raycompile.client import failures, registry
from raycompile.client.ticket import Build, Order
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import Priority, Warm
from raycompile.jobs.toolchain import Toolchain
from raycompile.report.counters import counters
from raycompile.settings import Settings

SERIAL = "compile_threads_is_1"


def _serial_was_asked_for(threads: int | None) -> bool:
    """Inductor also picks one thread on a one-core host, which gains the most from a cluster."""
    if os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "").strip() == "1":
        return True
    return threads is not None and threads <= 1 and len(os.sched_getaffinity(0)) > 1


class Session:
    def __init__(self, settings: Settings, compile_threads: int | None = None) -> None:
        self.settings = settings
        self.is_serial = not settings.force and _serial_was_asked_for(
            compile_threads or config.compile_threads
        )
        self._builds: dict[tuple[str, str], Build] = {}

        self.candidates: dict[str, Future[object]] = {}
        """The builds of template candidates, by the path of their module."""

    def warm(self, toolchain: Toolchain) -> None:
        registry.client_for(self.settings.address).warm(Warm(toolchain, self.settings.max_workers))

    def submit(self, job: Job, destination: Destination, priority: Priority, is_candidate: bool) -> Build:
        """A job that has failed is not tried again: Inductor asks for most builds twice."""
        name = job.key, destination.folder
        build = self._builds.get(name)
        if build is None or build.cancelled() or (build.done() and build.exception() is None):
            folder = os.path.join(cache_dir(), "raycompile-failures")
            order = Order(job, destination, self.settings, priority, is_candidate, folder)
            build = self._builds[name] = registry.client_for(self.settings.address).submit(order)
        return build

    def hurry(self, builds: Iterable[Build]) -> None:
        if pending := [build for build in builds if not build.done()]:
            registry.client_for(self.settings.address).hurry(pending)

    def cancel(self, builds: Iterable[Build]) -> None:
        if pending := [build for build in builds if not build.done()]:
            for build in pending:
                self._builds.pop((build.order.job.key, build.order.destination.folder), None)
            registry.client_for(self.settings.address).cancel(pending)

    def keep_here(self, reason: str, cause: str) -> None:
        """The caller is about to do here what the cluster cannot. Without fallback, that is an error."""
        if not self.settings.fallback:
            raise failures.without_fallback(f"The cluster cannot be used: {cause}")
        counters.warn_once(reason, f"building on this machine, because {cause}")

    def close(self) -> None:
        """Drop what is still on its way: nothing will wait for it. The session can be used again."""
        self.cancel(list(self._builds.values()))
        self._builds.clear()
        self.candidates.clear()
