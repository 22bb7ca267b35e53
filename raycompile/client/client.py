"""Sees every job through to an end: on the cluster if it can, and on this machine if it must.

    submit -> ticket -> sidecar -> cluster ------> Finished ---> future
                 |                                    | failed     ^
                 | no cluster, no worker, or slow     v            |
                 `-> local builder -- failed --> local builder with real torch

All state belongs to one thread. Callers, sidecars and local builders only post events to it.
"""

import logging
import queue
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from raycompile.client import accounting, failures, fallback
from raycompile.client.cache_locks import CacheLocks
from raycompile.client.calls import Calls, NoAnswerError
from raycompile.client.connection import ClusterConnection
from raycompile.client.local import LocalBuilders
from raycompile.client.open_tickets import OpenTickets
from raycompile.client.sidecar_process import SidecarProcess
from raycompile.client.ticket import Build, BuildInProcessError, BuildRequest, Ticket
from raycompile.jobs import archive, protocol
from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.protocol import Finished, Notice, Priority, StartWorkers
from raycompile.jobs.questions import Put, Question
from raycompile.jobs.toolchain import Toolchain
from raycompile.report.counters import counters
from raycompile.system.clock import AwakeClock
from raycompile.system.processes import start_thread

log = logging.getLogger(__name__)

_SHUT_DOWN = fallback.FallbackCause("shut_down", "raycompile was shut down during a compile")
_PREPARED_BUILDERS = 4  # Enough for the kernels of one layer.
_TICK_S = 0.1
_REPORT_S = 0.5
_KEEP_BUILDERS_S = 20.0
_KEEP_SPECULATIVE_S = 120.0
_KEEP_SIDECAR_S = 120.0

_Answer = TypeVar("_Answer")


class Client:
    """Runs this process's jobs on one cluster, with fallback. Its public methods are thread-safe."""

    def __init__(self, cluster: protocol.ClusterSpec) -> None:
        self._clock = AwakeClock()
        self._events: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._cluster = ClusterConnection(
            cluster, self._clock, lambda *args: self._events.put(partial(self._on_notices, *args))
        )
        self._local = LocalBuilders(lambda *report: self._events.put(partial(self._on_local, *report)))
        self._calls = Calls(self._cluster, self._clock)
        self._locks = CacheLocks()
        self._tickets = OpenTickets(self._cluster)
        self._used_at = self._stalled_since = self._reviewed_at = self._reported_at = 0.0
        self._calls_checked_at = 0.0
        # Set when a job falls back from a busy cluster. Later jobs then skip the wait, until one starts.
        self._is_cluster_busy = False
        self._closing = threading.Lock()
        self.is_closed = False
        self._why_closed = _SHUT_DOWN
        self._thread: threading.Thread | None = None
        try:
            self._thread = start_thread("raycompile-client", self._run)
        except OSError as error:  # The registry makes another client for the next request.
            self.is_closed = True
            self._why_closed = fallback.FallbackCause(
                failures.PROCESS_LIMIT, f"A thread did not start: {error}"
            )

    def open(self) -> None:
        """Start the sidecar, for a question that is coming."""
        self._events.put(self._on_open)

    def warm(self, message: StartWorkers) -> None:
        """Ask the cluster to start workers for jobs that are coming."""
        self._events.put(partial(self._on_warm, message))

    def prepare_local_builders(self, toolchain: Toolchain) -> None:
        """Start local builders for jobs that will soon be awaited, unless the cluster has workers."""
        self._events.put(partial(self._on_prepare_local_builders, toolchain))

    def submit(self, request: BuildRequest) -> Build:
        build = Build(request)
        with self._closing:
            if self.is_closed:
                fallback.abandon(build, self._why_closed)
            else:
                self._events.put(partial(self._on_submit, build))
        return build

    def call(self, question: Question[_Answer]) -> Future[_Answer]:
        """The coordinator's answer, or a NoAnswerError."""
        answer: Future[_Answer] = Future()
        with self._closing:
            if self.is_closed:
                answer.set_exception(NoAnswerError(self._why_closed.cause))
            else:
                self._events.put(partial(self._on_call, question, answer))
        return answer

    @property
    def status(self) -> protocol.Status | None:
        """None unless the cluster is up."""
        return self._cluster.status

    @property
    def is_up(self) -> bool:
        return self.status is not None

    @property
    def is_open(self) -> bool:
        """Whether a sidecar process is running. It may still be connecting to the cluster."""
        return self._cluster.is_open

    @property
    def has_store(self) -> bool:
        return self._cluster.has_store

    def promote(self, builds: Iterable[Build]) -> None:
        """Give these builds the highest priority, since the caller is about to wait for them."""
        self._events.put(partial(self._on_promote, list(builds)))

    def cancel(self, builds: Iterable[Build]) -> None:
        self._events.put(partial(self._on_cancel, list(builds)))

    def answer(self, build: Build, name: str, value: bytes) -> None:
        """For a job that has asked something. If it is run again, it will ask again."""
        self._events.put(partial(self._on_answer, build, name, value))

    def close(self, wait_s: float) -> None:
        self._events.put(None)
        if self._thread is not None:
            self._thread.join(wait_s)

    def _run(self) -> None:
        try:
            while (event := self._next_event()) is not None:
                event()
                if self._events.empty() or self._clock.now() - self._reviewed_at > _TICK_S:
                    self._review()
        except Exception:
            log.exception("raycompile: the client failed. Its kernels will be built in this process.")
        with self._closing:
            self.is_closed = True
        sidecar = self._cluster.close()
        while not self._events.empty():
            event = self._events.get()
            if isinstance(event, partial) and event.func == self._on_submit:
                fallback.abandon(event.args[0], _SHUT_DOWN)
            elif isinstance(event, partial) and event.func == self._on_call:
                event.args[1].set_exception(NoAnswerError(_SHUT_DOWN.cause))
        self._calls.fail_all(_SHUT_DOWN.cause)
        for ticket in self._tickets:
            for build in ticket.builds:
                fallback.abandon(build, _SHUT_DOWN)
        self._local.close()
        self._locks.close()
        if sidecar is not None:
            sidecar.wait_closed()

    def _next_event(self) -> Callable[[], None] | None:
        is_asleep = not self._tickets and not self._cluster.is_open and self._idle_s() > _KEEP_SIDECAR_S
        try:
            return self._events.get(timeout=None if is_asleep else _TICK_S if self._tickets else 5 * _TICK_S)
        except queue.Empty:
            return lambda: None

    def _idle_s(self) -> float:
        return self._clock.now() - self._used_at

    # Events from callers.

    def _on_open(self) -> None:
        self._used_at = self._clock.now()
        self._cluster.open()

    def _on_warm(self, message: StartWorkers) -> None:
        self._on_open()
        self._cluster.send(message)

    def _on_prepare_local_builders(self, toolchain: Toolchain) -> None:
        self._used_at = self._clock.now()
        if not self._cluster.has_workers(toolchain):
            self._local.prepare(toolchain, _PREPARED_BUILDERS)

    def _on_call(self, question: Question[_Answer], answer: Future[_Answer]) -> None:
        self._used_at = self._clock.now()
        self._calls.send(question, answer)

    def _on_submit(self, build: Build) -> None:
        if not self._tickets and not self._is_cluster_busy:
            self._stalled_since = self._clock.now()
        self._promote(self._tickets.add(build, self._clock.now()), build.request.priority)

    def _on_promote(self, builds: list[Build]) -> None:
        for build in builds:
            if ticket := self._tickets.of(build):
                self._promote(ticket, Priority.AWAITED)

    def _promote(self, ticket: Ticket, priority: Priority) -> None:
        if priority is Priority.AWAITED and ticket.awaited_at is None:
            ticket.awaited_at = self._clock.now()
            self._reviewed_at = 0.0
        if priority < ticket.request.priority:
            ticket.request = replace(ticket.request, priority=priority)
            if ticket.is_sent:
                self._cluster.send(protocol.Promote(ticket.id, priority))

    def _on_answer(self, build: Build, name: str, value: bytes) -> None:
        if (ticket := self._tickets.of(build)) is not None and ticket.is_sent:
            self._cluster.send(protocol.Answer(ticket.id, name, value))

    def _on_cancel(self, builds: list[Build]) -> None:
        for build in builds:
            ticket = self._tickets.of(build)
            if ticket is not None and build in ticket.builds:
                ticket.builds.remove(build)
                build.cancel()
                build.set_running_or_notify_cancel()
                if not ticket.builds:
                    self._end(ticket, 0.0)

    # Events from the cluster and the local builders.

    def _on_notices(self, sidecar: SidecarProcess, notices: list[Notice]) -> None:
        for notice in self._cluster.accept(sidecar, notices):
            if isinstance(notice, protocol.Lost):
                self._on_lost(notice)
            elif isinstance(notice, protocol.Reply):
                self._calls.on_reply(notice)
            elif isinstance(notice, protocol.StoreTrouble):
                counters.add_reason("store_unavailable")
                counters.warn_once("store_unavailable", f"going on without the store: {notice.cause}")
            elif isinstance(notice, protocol.NoClusterFound):
                accounting.found_no_cluster()
                if self._cluster.is_absent:
                    self._calls.fail_all("there is no cluster", but_for_the_store=True)
            elif isinstance(notice, protocol.Status):
                counters.workers = max(notice.workers.values(), default=0)
            elif ticket := self._tickets.get(notice.ticket):
                self._on_job_notice(ticket, notice)

    def _on_job_notice(self, ticket: Ticket, notice: protocol.JobNotice) -> None:
        ticket.may_be_stored = False
        ticket.tell(notice)
        if isinstance(notice, protocol.NotStored):
            return
        self._stalled_since, self._is_cluster_busy = self._clock.now(), False
        is_running = isinstance(notice, protocol.Started | protocol.Progress)
        ticket.started_at = self._clock.now() if is_running else None
        if isinstance(notice, protocol.Requeued):
            counters.add("retries")
        elif isinstance(notice, Finished):
            self._on_finished(ticket, notice)

    def _on_lost(self, lost: protocol.Lost) -> None:
        if was_up := self._cluster.status is not None:
            self._stalled_since = self._clock.now()
        self._cluster.fail(lost)
        self._calls.on_cluster_lost(lost.cause)
        counters.workers = 0
        if was_up and self._tickets:
            counters.warn_once("no_cluster", f"lost the cluster, and will reconnect. The cause: {lost.cause}")
        self._reviewed_at = 0.0
        if (resent := self._tickets.on_cluster_lost()) and was_up:
            counters.add("retries", resent)

    def _on_finished(self, ticket: Ticket, finished: Finished) -> None:
        self._tickets.on_finished(ticket)
        if finished.outcome.verdict is Verdict.BUILT:
            accounting.built_by_cluster(self._cluster.spec, ticket, finished)
            self._end(ticket, finished.outcome.seconds)
        else:
            has_last_try = ticket.request.settings.fallback and not ticket.request.job.is_graph
            self._failed(ticket, finished.outcome, is_last=not has_last_try)

    def _on_local(self, ticket_id: int, outcome: Outcome, files: bytes) -> None:
        with_torch = self._local.release(ticket_id)
        self._locks.release(ticket_id)
        self._reviewed_at = 0.0
        if ticket := self._tickets.get(ticket_id):
            reason, ticket.local_reason = ticket.local_reason, None
            assert reason is not None
            if outcome.verdict is not Verdict.BUILT:
                if is_at_limit := failures.met_process_limit(outcome):
                    self._local.close_idle()  # Inductor is about to need processes for its own build.
                self._failed(ticket, outcome, is_last=with_torch or is_at_limit)
                return
            accounting.built_here(ticket, outcome, reason)
            if store := ticket.request.store:
                files = archive.with_cost(files, outcome.seconds)
                self._calls.send(Put(store, ticket.request.job.name_in(store), files, False), Future())
            self._end(ticket, outcome.seconds)

    def _failed(self, ticket: Ticket, outcome: Outcome, is_last: bool) -> None:
        accounting.failed(ticket, outcome)
        ticket.failures.append(outcome)
        self._reviewed_at = 0.0
        if is_last or (outcome.verdict is Verdict.TIMED_OUT and ticket.request.is_candidate):
            self._end(ticket, failures.error_for(ticket.request, ticket.failures))

    def _end(self, ticket: Ticket, result: float | Exception) -> None:
        self._tickets.remove(ticket)
        self._used_at = self._clock.now()
        if ticket.local_reason is not None:
            self._local.abort(ticket.id)
        for build in ticket.builds:
            if isinstance(result, Exception):
                build.set_exception(result)
            else:
                build.set_result(result)

    # Periodic work: deadlines, sending and fallback.

    def _review(self) -> None:
        if lost := self._cluster.check_timeout():
            self._on_lost(lost)
        if self._clock.now() - self._calls_checked_at > _TICK_S:
            self._calls_checked_at = self._clock.now()
            self._calls.fail_overdue()
        is_report_due = self.is_up and self._clock.now() - self._reported_at > _REPORT_S
        if is_report_due and (added := counters.take_increments()):
            self._reported_at = self._clock.now()
            self._cluster.send(protocol.CounterUpdate(added))
        if not self._tickets:
            if self._idle_s() > _KEEP_BUILDERS_S:
                self._is_cluster_busy = False
                self._local.close_idle()
            if self._idle_s() > _KEEP_SIDECAR_S and not self._calls:
                self._cluster.close()  # A week of training should not keep a private instance alive.
            return
        self._tickets.send()
        now = self._clock.now()
        if now - self._reviewed_at >= _TICK_S or not self._reviewed_at:
            self._reviewed_at = now
            self._fall_back(now)

    def _fall_back(self, now: float) -> None:
        status = self._cluster.status
        if any(ticket.is_started for ticket in self._tickets):
            self._stalled_since = now
        for ticket in sorted(self._tickets, key=lambda it: it.request.priority):
            is_speculative = ticket.request.priority is Priority.SPECULATIVE
            if is_speculative and not ticket.is_started and now - ticket.made_at > _KEEP_SPECULATIVE_S:
                self._on_cancel(list(ticket.builds))
            if is_speculative or ticket.local_reason is not None:
                continue
            if (found := fallback.find_cause(ticket, self._cluster, now, self._stalled_since)) is None:
                continue
            reason, cause = found
            if ticket.request.job.is_graph:  # Its asker has torch loaded, and compiles it as stock would.
                self._end(ticket, BuildInProcessError(reason))
                continue
            if not ticket.request.settings.fallback:
                self._end(
                    ticket, failures.without_fallback(f"Cannot build {ticket.request.job.name}: {cause}")
                )
                continue
            if cause:
                counters.warn_once(reason, f"building kernels on this machine, because {cause}")
            cores_in_use = 0
            if reason == "cluster_busy" and status and now - self._stalled_since < fallback.QUEUED_S:
                cores_in_use = status.workers_here  # The cluster's workers are busy on this host.
            has_room = self._local.has_room(ticket.request.job.toolchain, cores_in_use)
            if has_room and self._locks.try_acquire(ticket, now):
                self._build_here(ticket, reason)

    def _build_here(self, ticket: Ticket, reason: str) -> None:
        if archive.is_installed(ticket.request.destination):
            self._locks.release(ticket.id)
            accounting.built_by_another_process(ticket, Outcome(Verdict.BUILT, socket.gethostname()))
            self._end(ticket, 0.0)
        else:
            ticket.local_reason = reason
            self._is_cluster_busy |= reason == "cluster_busy"
            self._local.start(ticket.id, ticket.request, with_torch=bool(ticket.failures))
