"""Who builds what: priorities, fairness, joining and retrying. It has no Ray and no clock in it.

submit -> a lane of its client (by priority, need) -> assign -> a worker -> finish -> every waiter
             ^                                                     |
             `----------------- crashed, lost or unfit ------------'
"""

import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from raycompile.jobs.job import Job, Outcome, Verdict
from raycompile.jobs.protocol import Finished, Notice, Priority, Progress, Requeued, Started, Submit
from raycompile.jobs.toolchain import Toolchain

MAX_TRIES = {Verdict.CRASHED: 3, Verdict.LOST: 8}
"""Tries for each job. A lost worker is not the kernel's fault, so that limit only ensures an end."""

MAX_BATCH = 16

# A call through Ray takes the coordinator a millisecond or more. A large fleet gets several jobs in each.
_WORKERS_PER_BATCHED_JOB = 100


class Pool(NamedTuple):
    """What a worker was started with."""

    runtime_env: str
    memory: int = 0
    is_for_graphs: bool = False


class Need(NamedTuple):
    """What a job asks of a worker."""

    runtime_env: str
    toolchain: Toolchain

    @property
    def pool(self) -> Pool:
        return Pool(self.runtime_env, self.toolchain.memory, self.toolchain.kind == "graph")


class Assignment(NamedTuple):
    worker: int
    jobs: tuple[Job, ...]
    timeout_s: float


@dataclass(eq=False)
class _Client:
    """One client's limit on workers, and its open jobs."""

    name: str
    runtime_env: str
    max_workers: int = 1
    running: int = 0
    running_jobs: int = 0
    waiters: dict[int, "_Waiter"] = field(default_factory=dict)


@dataclass(eq=False)
class _Waiter:
    """One client's request for an entry."""

    client: _Client
    ticket: int
    entry: "_Entry"
    need: Need
    priority: Priority
    timeout_s: float


@dataclass(eq=False)
class _Entry:
    """One distinct job, and the requests that wait for it."""

    job: Job
    waiters: dict[_Waiter, None] = field(default_factory=dict)
    worker: int | None = None
    """The one that is running it."""
    parts: list[bytes] = field(default_factory=list)
    answered: set[str] = field(default_factory=set)
    """What that run has reported, and the names of its questions that have an answer."""
    failures: Counter[Verdict] = field(default_factory=Counter)
    failed_on: set[str] = field(default_factory=set)

    never_batch: bool = False
    """Set after a failed run, so that the next failure can be blamed on this job alone."""

    @property
    def is_running(self) -> bool:
        return self.worker is not None


class _Run(NamedTuple):
    """The entries that one worker is building, and the waiter whose turn it was."""

    entries: list[_Entry]
    waiter: _Waiter
    timeout_s: float


class _Site(NamedTuple):
    """A pool on one node. Workers at one site are interchangeable."""

    pool: Pool
    node: str


_Lanes = dict[Need, dict[_Waiter, None]]


class Queue:
    """Assigns jobs to workers by priority, with clients taking turns. Equal jobs are built once."""

    def __init__(self, notify: Callable[[str, Notice], None]) -> None:
        self._notify = notify
        self._clients: dict[str, _Client] = {}
        self._entries: dict[str, _Entry] = {}
        # Only clients with something queued are here, in the order of their turns.
        self._turns: dict[Priority, OrderedDict[_Client, _Lanes]] = {p: OrderedDict() for p in Priority}
        self._sites: dict[int, _Site] = {}
        self._worker_counts: Counter[_Site] = Counter()
        self._idle: dict[_Site, list[int]] = {}
        self._runs: dict[int, _Run] = {}
        self.unfit: dict[Need, dict[str, str]] = {}
        """The nodes that cannot meet each need, and why."""

    def add_client(self, name: str, runtime_env: str) -> None:
        self._clients[name] = _Client(name, runtime_env)

    def drop_client(self, name: str) -> None:
        for waiter in list(self._clients.pop(name).waiters.values()):
            self._forget(waiter)

    def submit(self, name: str, request: Submit) -> None:
        client = self._clients[name]
        client.max_workers = request.max_workers
        entry = self._entries.setdefault(request.job.key, _Entry(request.job))
        need = Need(client.runtime_env, request.job.toolchain)
        waiter = _Waiter(client, request.ticket, entry, need, request.priority, request.timeout_s)
        client.waiters[request.ticket] = waiter
        entry.waiters[waiter] = None
        if entry.is_running:
            self._notify(name, Started(request.ticket))
            if entry.parts:  # The job may be waiting for an answer, and its first asker may have gone.
                self._notify(name, Progress(request.ticket, tuple(entry.parts)))
        else:
            self._enqueue(waiter)

    def promote(self, name: str, ticket: int, priority: Priority) -> None:
        waiter = self._clients[name].waiters.get(ticket)
        if waiter is None or waiter.priority <= priority:
            return
        if waiter.entry.is_running:
            waiter.priority = priority
        else:
            self._dequeue(waiter)
            waiter.priority = priority
            self._enqueue(waiter)

    def cancel(self, name: str, ticket: int) -> None:
        if waiter := self._clients[name].waiters.get(ticket):
            self._forget(waiter)

    def add_worker(self, worker: int, pool: Pool, node: str) -> None:
        self._sites[worker] = site = _Site(pool, node)
        self._worker_counts[site] += 1
        self._idle.setdefault(site, []).append(worker)

    def remove_worker(self, worker: int, outcome: Outcome) -> None:
        """The worker is gone, or given up for lost. ``outcome`` is that of its job, if it had one."""
        if worker in self._runs:
            self.finish(worker, [outcome])
        site = self._sites.pop(worker)
        self._worker_counts -= Counter([site])
        self._take_idle(site, worker)

    def mark_unfit(self, need: Need, node: str, outcome: Outcome) -> None:
        self.unfit.setdefault(need, {})[node] = f"on node {outcome.host}, {outcome.detail}"

    def assign(self) -> list[Assignment]:
        """Give jobs to idle workers."""
        assignments = []
        for site in list(self._idle):
            while site in self._idle and (waiter := self._next_for(site)):
                entries = [waiter.entry, *self._batched_with(waiter)]
                # The worker that was last busy goes first, so that spare ones stay idle and can leave.
                worker = self._take_idle(site, self._idle[site][-1])
                assignments.append(self._start(worker, waiter, entries))
        return assignments

    def report(self, worker: int, parts: tuple[bytes, ...]) -> None:
        """Pass on what a worker's job has made so far."""
        (entry := self._runs[worker].entries[0]).parts.extend(parts)
        for waiter in entry.waiters:
            self._notify(waiter.client.name, Progress(waiter.ticket, parts))

    def worker_to_answer(self, name: str, ticket: int, question: str) -> int | None:
        """The worker that is running this ticket's job, unless it has been given that answer before."""
        waiter = self._clients[name].waiters.get(ticket)
        if waiter is None or not waiter.entry.is_running or question in waiter.entry.answered:
            return None
        waiter.entry.answered.add(question)
        return waiter.entry.worker

    def finish(self, worker: int, outcomes: Sequence[Outcome], archives: object = None) -> None:
        """End a worker's run. One outcome for several jobs means a failed batch, which costs no try."""
        entries, chosen, timeout_s = self._runs.pop(worker)
        site = self._sites[worker]
        self._idle.setdefault(site, []).append(worker)
        chosen.client.running -= 1
        chosen.client.running_jobs -= len(entries)
        for position, entry in enumerate(entries):
            outcome = outcomes[min(position, len(outcomes) - 1)]
            answered = list(entry.waiters)
            if outcome.verdict is Verdict.UNFIT:
                self.mark_unfit(chosen.need, site.node, outcome)
                answered = []
            elif len(outcomes) < len(entries):
                answered = []
            elif outcome.verdict is Verdict.TIMED_OUT:
                answered = [waiter for waiter in answered if waiter.timeout_s <= timeout_s]
            elif outcome.verdict in MAX_TRIES:
                entry.failures[outcome.verdict] += 1
                entry.failed_on.add(site.node)
                if entry.failures[outcome.verdict] < MAX_TRIES[outcome.verdict]:
                    answered = []
            files = archives if outcome.verdict is Verdict.BUILT else None
            for index, waiter in enumerate(answered):
                self._forget(waiter)
                self._notify(waiter.client.name, Finished(waiter.ticket, outcome, index > 0, files, position))
            self._requeue(entry)

    def _requeue(self, entry: _Entry) -> None:
        """Queue the entry again for its remaining waiters, or drop it if there are none."""
        entry.never_batch = True
        entry.worker, entry.parts, entry.answered = None, [], set()
        for waiter in entry.waiters:
            self._enqueue(waiter)
            self._notify(waiter.client.name, Requeued(waiter.ticket))
        if not entry.waiters:
            del self._entries[entry.job.key]

    def is_busy(self, worker: int) -> bool:
        return worker in self._runs

    def is_wasted(self, worker: int) -> bool:
        """Whether the worker is building only jobs that nobody waits for any more."""
        return worker in self._runs and not any(entry.waiters for entry in self._runs[worker].entries)

    def workers_for(self, need: Need) -> int:
        return sum(count for site, count in self._worker_counts.items() if self._fits(site, need))

    def workers_on(self, node: str) -> int:
        """How many of the node's CPUs are held by workers."""
        counts = self._worker_counts.items()
        return sum(count for site, count in counts if site.node == node and not site.pool.is_for_graphs)

    def open_jobs(self, name: str) -> int:
        return len(self._clients[name].waiters)

    def sizes(self) -> dict[str, int]:
        running = sum(len(run.entries) for run in self._runs.values())
        return {"running": running, "queued": len(self._entries) - running}

    def running(self) -> Counter[Need]:
        return Counter(run.waiter.need for run in self._runs.values())

    def queued(self) -> Counter[Need]:
        """How many more workers each need could use right now."""
        wanted: Counter[Need] = Counter()
        room = {client: max(0, client.max_workers - client.running) for client in self._clients.values()}
        for turns in self._turns.values():
            for client, lanes in turns.items():
                for need, lane in lanes.items():
                    wanted[need] += (count := min(len(lane), room[client]))
                    room[client] -= count
        distinct = self.sizes()["queued"]
        return +Counter({need: min(count, distinct) for need, count in wanted.items()})

    def _fits(self, site: _Site, need: Need) -> bool:
        return site.pool == need.pool and site.node not in self.unfit.get(need, ())

    def _next_for(self, site: _Site) -> _Waiter | None:
        for turns in self._turns.values():
            for client, lanes in turns.items():
                if client.running < client.max_workers and (waiter := next(self._suited(site, lanes), None)):
                    turns.move_to_end(client)
                    return waiter
        return None

    def _suited(self, site: _Site, lanes: _Lanes) -> Iterator[_Waiter]:
        for need, lane in lanes.items():
            for waiter in lane if self._fits(site, need) else ():
                failed_on = waiter.entry.failed_on
                if site.node not in failed_on or not any(
                    other.node not in failed_on and self._fits(other, need) for other in self._worker_counts
                ):
                    yield waiter

    def _batched_with(self, chosen: _Waiter) -> list[_Entry]:
        """When jobs outnumber free workers, several share a run of the compiler or a call through Ray."""
        first, need, client = chosen.entry, chosen.need, chosen.client
        most = MAX_BATCH if first.job.batch else min(MAX_BATCH, len(self._sites) // _WORKERS_PER_BATCHED_JOB)
        if most < 2 or first.never_batch or first.job.is_graph:
            return []
        lane = self._turns[chosen.priority][client][need]
        idle = sum(len(workers) for site, workers in self._idle.items() if self._fits(site, need))
        client_count = len(self._turns[chosen.priority])
        workers = min(self.workers_for(need), client_count * client.max_workers)
        if first.job.batch:
            even = (len(lane) + client.running_jobs) * client_count / workers
        else:
            # These are built one after another, so the last batches are smaller and end sooner. With still
            # smaller ones, the calls would leave the coordinator no time to take in more jobs.
            even = max(len(lane) * client_count / (2 * workers), most / 2)
        free = min(idle, client_count * (client.max_workers - client.running))
        share = min(len(lane) * client_count / free, even, most)
        near = dict.fromkeys(waiter.entry for waiter in itertools.islice(lane, 4 * MAX_BATCH))
        alike = [
            it for it in near if it.job.batch == first.job.batch and not it.never_batch and it is not first
        ]
        return alike[: math.ceil(share) - 1]

    def _start(self, worker: int, chosen: _Waiter, entries: list[_Entry]) -> Assignment:
        waiters = [waiter for entry in entries for waiter in entry.waiters]
        for waiter in waiters:
            self._dequeue(waiter)
            self._notify(waiter.client.name, Started(waiter.ticket))
            waiter.entry.worker = worker
        chosen.client.running += 1
        chosen.client.running_jobs += len(entries)
        timeout_s = min(waiter.timeout_s for waiter in waiters)
        self._runs[worker] = _Run(entries, chosen, timeout_s)
        jobs = tuple(replace(entry.job, toolchain=chosen.need.toolchain) for entry in entries)
        return Assignment(worker, jobs, timeout_s)

    def _take_idle(self, site: _Site, worker: int) -> int:
        self._idle[site].remove(worker)
        if not self._idle[site]:
            del self._idle[site]
        return worker

    def _enqueue(self, waiter: _Waiter) -> None:
        lanes = self._turns[waiter.priority].setdefault(waiter.client, {})
        lanes.setdefault(waiter.need, {})[waiter] = None

    def _dequeue(self, waiter: _Waiter) -> None:
        turns = self._turns[waiter.priority]
        lanes = turns[waiter.client]
        del lanes[waiter.need][waiter]
        if not lanes[waiter.need]:
            del lanes[waiter.need]
        if not lanes:
            del turns[waiter.client]

    def _forget(self, waiter: _Waiter) -> None:
        entry = waiter.entry
        del waiter.client.waiters[waiter.ticket]
        del entry.waiters[waiter]
        if not entry.is_running:
            self._dequeue(waiter)
            if not entry.waiters:
                del self._entries[entry.job.key]
