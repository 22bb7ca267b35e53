"""Builders on this machine, for the work that the cluster does not do."""

import itertools
import socket
import threading
from collections.abc import Callable
from dataclasses import replace

from raycompile.client.ticket import Order
from raycompile.jobs import archive
from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.toolchain import Toolchain
from raycompile.workers.builder import Builder

_THREAD = "raycompile-local"


class LocalBuilders:
    """Used from one thread. Each build waits on a thread of its own, and reports through ``on_done``."""

    def __init__(self, on_done: Callable[[int, Outcome, bytes], None]) -> None:
        self._on_done = on_done
        self._idle: list[Builder] = []
        self._busy: dict[int, Builder] = {}
        self._names: dict[int, str] = {}
        self._starting: dict[Builder, threading.Thread] = {}

    @property
    def running(self) -> int:
        return len(self._busy)

    def prepare(self, toolchain: Toolchain, count: int) -> None:
        have = sum(builder.toolchain == toolchain for builder in (*self._idle, *self._busy.values()))
        for builder in [Builder(toolchain) for _ in range(count - have)]:
            self._idle.append(builder)
            self._starting[builder] = threading.Thread(target=builder.prepare, name=_THREAD, daemon=True)
            self._starting[builder].start()

    def start(self, ticket: int, order: Order, with_torch: bool) -> None:
        kind = (order.job.toolchain, with_torch)
        builder = next((idle for idle in self._idle if (idle.toolchain, idle.with_torch) == kind), None)
        if builder is None:
            builder = Builder(*kind)
        else:
            self._idle.remove(builder)
        self._busy[ticket] = builder
        names = (f"local-{number}" for number in itertools.count())
        self._names[ticket] = next(name for name in names if name not in self._names.values())
        threading.Thread(target=self._build, args=(ticket, order, builder), name=_THREAD, daemon=True).start()

    def release(self, ticket: int) -> bool:
        """Call this for each report. Returns whether that build had real torch."""
        del self._names[ticket]
        self._idle.append(builder := self._busy.pop(ticket))
        return builder.with_torch

    def abort(self, ticket: int) -> None:
        self._busy[ticket].abort()

    def close_idle(self) -> None:
        while self._idle:
            (builder := self._idle.pop()).abort()
            self._wait_for_start(builder)
            builder.close()

    def close(self) -> None:
        for builder in self._busy.values():
            builder.abort()
        self.close_idle()

    def _wait_for_start(self, builder: Builder) -> None:
        if thread := self._starting.pop(builder, None):
            thread.join()

    def _build(self, ticket: int, order: Order, builder: Builder) -> None:
        self._wait_for_start(builder)
        files = b""
        try:
            outcome, files = builder.build(order.job, order.settings.compile_timeout_s)
            if outcome.verdict is Verdict.BUILT:
                archive.install(files, order.destination)
        except Exception as error:  # Whatever it is, the ticket must hear of it.
            outcome = Outcome(Verdict.UNABLE, socket.gethostname(), detail=f"{type(error).__name__}: {error}")
        self._on_done(ticket, replace(outcome, worker=self._names[ticket]), files)
