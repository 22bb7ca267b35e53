"""The builds that one compilation has asked for."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace

from raycompile.client import registry
from raycompile.client.client import Client
from raycompile.client.ticket import Build, BuildRequest, ticket_name
from raycompile.compilation.store_client import StoreClient
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import Priority
from raycompile.settings import Settings


class Builds:
    """Safe from any thread."""

    def __init__(self, settings: Settings, store: StoreClient, cache_dir: Callable[[], str]) -> None:
        """A job that crashes or hangs is saved below ``cache_dir()``."""
        self._cache_dir = cache_dir
        self._settings = settings
        self._store = store
        self._pending: set[Build] = set()
        self._failed: dict[tuple[str, str], Build] = {}

    @property
    def client(self) -> Client:
        """Looked up each time, since ``raycompile.shutdown()`` replaces it."""
        return registry.client_for(self._settings.cluster)

    def submit(
        self, job: Job, destination: Destination, priority: Priority, is_candidate: bool, afresh: bool = False
    ) -> Build:
        """With ``afresh``, the store is passed over.

        A job that has failed is not tried again: Inductor asks for most builds twice.
        """
        if (build := self._failed.get((job.key, destination.folder))) is not None:
            return build
        request = self.request(job, destination, priority, is_candidate)
        return self.send(replace(request, store=None) if afresh else request)

    def request(
        self, job: Job, destination: Destination, priority: Priority, is_candidate: bool
    ) -> BuildRequest:
        failures_folder = os.path.join(self._cache_dir(), "raycompile-failures")
        store = None if self._store.is_skipped_for_now else self._store.spec
        return BuildRequest(job, destination, self._settings, priority, is_candidate, failures_folder, store)

    def send(self, request: BuildRequest) -> Build:
        self.track(new := self.client.submit(request))
        return new

    def track(self, build: Build) -> None:
        self._pending.add(build)
        build.add_done_callback(lambda _: self._on_done(build))

    def _on_done(self, build: Build) -> None:
        self._pending.discard(build)
        if not build.cancelled() and build.exception() is not None:
            self._failed[ticket_name(build.request)] = build

    def pending_kernels(self) -> list[Build]:
        return [build for build in list(self._pending) if not build.request.job.is_graph]

    def promote(self, builds: Iterable[Build]) -> None:
        """Move these to the front of every queue, because the caller is about to wait for them."""
        if pending := [build for build in builds if not build.done()]:
            self.client.promote(pending)

    def promote_libraries(self) -> None:
        """Inductor holds no future of ours for a C++, CUDA or HIP library."""
        self.promote([build for build in list(self._pending) if build.request.job.toolchain.kind == "cpp"])

    def cancel(self, builds: Iterable[Build]) -> None:
        if pending := [build for build in builds if not build.done()]:
            self.client.cancel(pending)

    def cancel_all(self) -> None:
        self.cancel(list(self._pending))
        self._failed.clear()
