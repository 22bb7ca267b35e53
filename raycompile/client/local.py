"""Builders on this machine, for the work that the cluster does not do."""

import contextlib
import itertools
import math
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from raycompile.client.ticket import BuildRequest
from raycompile.jobs import archive
from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.toolchain import Toolchain
from raycompile.system import machine
from raycompile.system.processes import start_thread
from raycompile.workers.process import Builder

_THREAD = "raycompile-local"
_USUAL_BUILD_BYTES = 2**29  # A builder, and a compiler that has read torch's headers.
_MEASURE_EVERY_S = 1.0


class LocalBuilders:
    """A pool of builders, used from one thread. Each build has a thread that calls ``on_done``."""

    def __init__(self, on_done: Callable[[int, Outcome, bytes], None]) -> None:
        self._on_done = on_done
        self._idle: list[Builder] = []
        self._busy: dict[int, Builder] = {}
        self._names: dict[int, str] = {}
        self._starting: dict[Builder, threading.Thread] = {}
        self._aborted: set[int] = set()
        self._cores, self._bytes, self._measured_at = 1, 0.0, -math.inf

    def has_room(self, toolchain: Toolchain, cores_in_use: int = 0) -> bool:
        """Whether one more build fits this rank's share of the host. A lone build always fits.

        ``cores_in_use`` are those that the cluster's workers take on this host.
        """
        self._measure()
        if len(self._busy) >= self._cores - math.ceil(cores_in_use / machine.ranks_here()):
            return False
        reserved = sum(_bytes_for(builder.toolchain) for builder in self._busy.values())
        return not self._busy or reserved + _bytes_for(toolchain) <= self._bytes

    def _measure(self) -> None:
        """Read the free cores and memory, but not while builds run: their memory would count twice."""
        if not self._busy and time.monotonic() - self._measured_at > _MEASURE_EVERY_S:
            self._cores, self._bytes = max(1, int(machine.cores_per_rank())), machine.spare_bytes_per_rank()
            self._measured_at = time.monotonic()

    def prepare(self, toolchain: Toolchain, count: int) -> None:
        self._measure()
        count = int(min(count, self._cores, max(1, self._bytes / _bytes_for(toolchain))))
        have = sum(builder.toolchain == toolchain for builder in (*self._idle, *self._busy.values()))
        with contextlib.suppress(OSError):  # A build that meets the limit on threads reports it.
            for builder in [Builder(toolchain) for _ in range(count - have)]:
                self._starting[builder] = start_thread(_THREAD, builder.prepare)
                self._idle.append(builder)

    def start(self, ticket: int, request: BuildRequest, with_torch: bool) -> None:
        kind = (request.job.toolchain, with_torch)
        builder = next((idle for idle in self._idle if (idle.toolchain, idle.with_torch) == kind), None)
        if builder is None:
            builder = Builder(*kind)
        else:
            self._idle.remove(builder)
        self._busy[ticket] = builder
        names = (f"local-{number}" for number in itertools.count())
        self._names[ticket] = next(name for name in names if name not in self._names.values())
        try:
            start_thread(_THREAD, lambda: self._build(ticket, request, builder))
        except OSError as error:
            self._on_done(ticket, _unable(error), b"")

    def release(self, ticket: int) -> bool:
        """Free the builder after ``on_done``. Returns whether it had the real torch rather than stubs."""
        del self._names[ticket]
        self._aborted.discard(ticket)
        self._idle.append(builder := self._busy.pop(ticket))
        return builder.with_torch

    def abort(self, ticket: int) -> None:
        self._aborted.add(ticket)
        self._busy[ticket].abort()

    def close_idle(self) -> None:
        while self._idle:
            builder = self._idle.pop()
            thread = self._starting.pop(builder, None)
            while thread is not None and thread.is_alive():  # It may have had no child to abort yet.
                builder.abort()
                thread.join(0.1)
            builder.close()

    def close(self) -> None:
        for ticket in self._busy:
            self.abort(ticket)
        self.close_idle()

    def _build(self, ticket: int, request: BuildRequest, builder: Builder) -> None:
        if thread := self._starting.pop(builder, None):
            thread.join()  # Builder.prepare has a time limit.
        files = b""
        try:
            outcome = builder.prepare()
            if ticket in self._aborted:  # Possibly before the builder had a child to kill.
                outcome = Outcome(Verdict.LOST, socket.gethostname())
            if outcome is None:
                outcome, files = builder.build(request.job, request.settings.compile_timeout_s)
            if outcome.verdict is Verdict.BUILT:
                archive.install(files, request.destination)
        except Exception as error:  # on_done must be called, or the job would never end.
            outcome = _unable(error)
        self._on_done(ticket, replace(outcome, worker=self._names[ticket]), files)


def _bytes_for(toolchain: Toolchain) -> int:
    return toolchain.memory or _USUAL_BUILD_BYTES


def _unable(error: Exception) -> Outcome:
    return Outcome(Verdict.UNABLE, socket.gethostname(), detail=f"{type(error).__name__}: {error}")
