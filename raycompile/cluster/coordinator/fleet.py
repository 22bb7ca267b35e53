"""The coordinator's compile and graph actors: started on demand, watched, replaced, and let go when idle."""

import asyncio
import contextlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import ray
from ray.exceptions import OutOfMemoryError, RayError

from raycompile.cluster.coordinator import demand
from raycompile.cluster.coordinator.actors import CompileActor
from raycompile.cluster.coordinator.ray_types import ActorHandle, NodeInfo
from raycompile.cluster.coordinator.tasks import spawn
from raycompile.cluster.scheduling import placement
from raycompile.cluster.scheduling.queue import Assignment, Need, Pool, Queue
from raycompile.jobs.job import Job, Outcome, Verdict
from raycompile.jobs.protocol import Answer
from raycompile.system.clock import AwakeClock
from raycompile.system.machine import SPARE_FROM_CORES

IDLE_S = 10.0
GRAPH_IDLE_S = 60.0  # A new one takes seconds to import torch.
_MOST_PROGRESS_CALLS_A_SECOND = 100
_IDLE_WHEN_OTHERS_WAIT_S = 1.0
_YIELD_S = 5.0  # For this long after giving CPUs back, no actor is started ahead of its job.
_STALE_DEMAND_S = 3.0  # Ray may go on reporting a pending actor for a moment after we have ended it.
_WASTED_S = 5.0
_PING_AFTER_S = 3.0
_MOST_PINGS_A_SECOND = 100
_ANSWER_S = 9.0
_RETRY_START_S = 3.0

# Actors asked for beyond the cluster's CPUs stay pending, which is what makes the autoscaler add nodes.
_MAX_PENDING = 16

NODE_MARK = "raycompile_builder"
"""If any node has this resource, only such nodes build."""

_RemoteActor = ray.remote(CompileActor)


def _has_marked_nodes(nodes: list[NodeInfo]) -> bool:
    return any(node["Alive"] and node["Resources"].get(NODE_MARK) for node in nodes)


def building_nodes(nodes: list[NodeInfo]) -> list[NodeInfo]:
    needs = NODE_MARK if _has_marked_nodes(nodes) else "CPU"
    return [
        it
        for it in nodes
        if it["Alive"] and it["Resources"].get("CPU", 0) >= 1 and it["Resources"].get(needs)
    ]


@dataclass(eq=False)
class _Worker:
    """The fleet's record of one compile actor."""

    id: int
    name: str
    actor: ActorHandle
    pool: Pool
    excluded_nodes: frozenset[str]
    used_at: float
    heard_at: float
    node: str | None = None
    """The id of the actor's node. None until the actor is ready."""

    placed_on: str | None = None
    """For a graph actor: the node that it was asked for on."""

    is_for_marked_nodes: bool = False
    """Whether it was asked for on a node with ``NODE_MARK``."""

    pinged_at: float | None = None
    runs: int = 0
    """How many assignments it has been given."""

    headers: set[str] = field(default_factory=set)
    """The keys of the header jobs that this actor was told to precompile for its node."""


class Fleet:
    """Scales the compile actors to the queue, and runs the queue's assignments on them."""

    def __init__(self, queue: Queue, clock: AwakeClock, on_change: Callable[[], None]) -> None:
        self._queue = queue
        self._clock = clock
        self._on_change = on_change
        self._workers: dict[int, _Worker] = {}
        self._ids = itertools.count()
        self._running_graphs = 0
        self._has_marked_nodes = False
        self._yielded_at = -math.inf
        self._withdrawn_at: list[float] = []
        self._cpus: dict[str, int] = {}
        self._memory: dict[str, float] = {}
        self._hosts: dict[str, str] = {}
        self._failed_starts: dict[Pool, tuple[float, str]] = {}

    def __len__(self) -> int:
        return len(self._workers)

    def set_nodes(self, nodes: list[NodeInfo]) -> None:
        self._hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in nodes}
        self._has_marked_nodes = _has_marked_nodes(nodes)
        self._cpus = {node["NodeID"]: int(node["Resources"]["CPU"]) for node in building_nodes(nodes)}
        self._memory = {node["NodeID"]: node["Resources"].get("memory", 0) for node in nodes}

    def has_spare_cores(self, askers_node: str) -> bool:
        return any(node != askers_node or cpus >= SPARE_FROM_CORES for node, cpus in self._cpus.items())

    def unfit_everywhere(self, need: Need) -> str | None:
        """Why no node can meet ``need``, once each has been asked."""
        unfit = self._queue.unfit.get(need, {})
        if self._cpus and all(node in unfit for node in self._cpus):
            return unfit[next(iter(self._cpus))]
        if self._cpus and need.pool.is_for_graphs and not any(self._room_for_graphs(need).values()):
            return "no node has enough memory for a graph actor"
        return None

    def _room_for_graphs(self, need: Need) -> Counter[str]:
        fit = self._cpus.keys() - self._queue.unfit.get(need, {}).keys()
        room = {it: placement.room_on_node(self._cpus[it], self._memory[it], need.pool.memory) for it in fit}
        return Counter(room)

    def trouble(self, runtime_env: str) -> str:
        """Why the last actor with this ``runtime_env`` failed to start, or an empty string."""
        return next(
            (why for pool, (_, why) in self._failed_starts.items() if pool.runtime_env == runtime_env), ""
        )

    def describe(self) -> list[dict[str, str]]:
        return [
            {
                "name": worker.name,
                "host": self._hosts.get(worker.node or "", ""),
                "state": self._state(worker),
            }
            for worker in self._workers.values()
        ]

    def _state(self, worker: _Worker) -> str:
        if worker.node is None:
            return "starting"
        return "building" if self._queue.is_busy(worker.id) else "idle"

    def precompile(self, need: Need, header: Job) -> None:
        """Precompile ``header`` once on each node that has a worker for ``need``."""
        workers = [worker for worker in self._workers.values() if worker.pool == need.pool]
        skipped_nodes = {None, *self._queue.unfit.get(need, ())}
        skipped_nodes |= {worker.node for worker in workers if header.key in worker.headers}
        for worker in {
            worker.node: worker for worker in workers if worker.node not in skipped_nodes
        }.values():
            worker.headers.add(header.key)
            worker.actor.precompile.remote(header)

    def pass_on(self, client: str, answer: Answer) -> None:
        if (number := self._queue.worker_to_answer(client, answer.ticket, answer.name)) is not None:
            worker = self._workers[number]
            worker.actor.answer.remote(worker.runs, answer.name, answer.value)

    def dispatch(self) -> None:
        for assignment in self._queue.assign():
            spawn(self._build(self._workers[assignment.worker], assignment))

    def scale(self, warm: Counter[Need]) -> None:
        """Start and stop actors to match the open jobs and ``warm``, the workers requested in advance."""
        queued = self._queue.queued()
        kept: set[_Worker] = set()
        if self._clock.now() - self._yielded_at < _YIELD_S:
            warm = Counter({need: count for need, count in warm.items() if need.pool.is_for_graphs})
        jobs = self._queue.running() + queued
        for need in jobs | warm:
            if self.unfit_everywhere(need):
                continue  # Demand would only make the autoscaler add more nodes of the same kind.
            excluded_nodes = frozenset(self._queue.unfit.get(need, ()))
            cpus = sum(count for node, count in self._cpus.items() if node not in excluded_nodes)
            count = max(min(jobs[need], cpus + _MAX_PENDING), min(warm[need], max(cpus, 1)))
            have = [
                worker for worker in self._workers.values() if self._may_serve(worker, need, excluded_nodes)
            ]
            have.sort(key=lambda worker: (worker.node is None, -worker.used_at))
            kept.update(have[:count])
            kept.update(self._start(need, excluded_nodes, count - len(have)))

        now = self._clock.now()
        starved_pools = {need.pool for need in queued}
        for worker in list(self._workers.values()):
            idle_s = 0.0 if self._queue.is_busy(worker.id) else now - worker.used_at
            # Graph actors compete only with each other, for room, and the rest only for CPUs.
            rivals = {it for it in starved_pools if it.is_for_graphs == worker.pool.is_for_graphs}
            if worker.node is not None and rivals - {worker.pool}:
                limit_s = _IDLE_WHEN_OTHERS_WAIT_S
            else:
                limit_s = math.inf if worker in kept else GRAPH_IDLE_S if worker.placed_on else IDLE_S
            if idle_s > limit_s:
                self._remove(worker, "it was idle")

    async def yield_cpus(self) -> None:
        """End the idle actors whose CPUs someone else is waiting for."""
        if not self._idle_on_cpus() or (usage := await asyncio.to_thread(demand.usage)) is None:
            return
        idle = self._idle_on_cpus()
        wanted = demand.nodes_wanted(usage, Counter(it.node or "" for it in idle), self._own_demand())
        for worker in (it for it in idle if it.node in wanted):
            self._yielded_at = self._clock.now()
            self._remove(worker, "others want its CPU")

    def _own_demand(self) -> int:
        """How many of the requests for a CPU that Ray reports may be ours."""
        pending = sum(it.node is None and not it.placed_on for it in self._workers.values())
        return pending + len(self._just_withdrawn())

    def _just_withdrawn(self) -> list[float]:
        return [it for it in self._withdrawn_at if self._clock.now() - it < _STALE_DEMAND_S]

    def _idle_on_cpus(self) -> list[_Worker]:
        since = self._clock.now() - _IDLE_WHEN_OTHERS_WAIT_S
        ready = (it for it in self._workers.values() if it.node is not None and not it.placed_on)
        return [it for it in ready if it.used_at < since and not self._queue.is_busy(it.id)]

    def watch(self) -> None:
        """Ping actors, and remove silent or unneeded ones. Ray takes a minute to notice a frozen node."""
        now = self._clock.now()
        ping_after_s = max(_PING_AFTER_S, len(self._workers) / _MOST_PINGS_A_SECOND)
        for worker in list(self._workers.values()):
            if worker.is_for_marked_nodes != self._has_marked_nodes and not self._queue.is_busy(worker.id):
                self._remove(worker, "other nodes are to build")
                continue
            if worker.node is None:
                if worker.placed_on and worker.placed_on not in self._cpus:  # Ray would wait for ever.
                    self._remove(worker, "its node has gone")
                continue
            if worker.pinged_at is not None and now - max(worker.pinged_at, worker.heard_at) > _ANSWER_S:
                self._remove(worker, f"The worker did not answer for {_ANSWER_S:.0f} s.")
            elif self._queue.is_wasted(worker.id) and now - worker.used_at > _WASTED_S:
                self._remove(worker, "nobody wants its job")
            elif now - worker.heard_at > ping_after_s and worker.pinged_at is None:
                worker.pinged_at = now
                spawn(self._ping(worker))

    @staticmethod
    def _may_serve(worker: _Worker, need: Need, excluded_nodes: frozenset[str]) -> bool:
        if worker.pool != need.pool:
            return False
        node = worker.node or worker.placed_on
        return excluded_nodes <= worker.excluded_nodes if node is None else node not in excluded_nodes

    def _start(self, need: Need, excluded_nodes: frozenset[str], count: int) -> list[_Worker]:
        now = self._clock.now()
        if need.pool in self._failed_starts and now - self._failed_starts[need.pool][0] < _RETRY_START_S:
            return []
        if not need.pool.is_for_graphs:
            elsewhere = f"!in({','.join(sorted(excluded_nodes))})" if excluded_nodes else None
            return [self._start_one(need, excluded_nodes, elsewhere) for _ in range(count)]
        room = self._room_for_graphs(need) - Counter(it.placed_on or "" for it in self._workers.values())
        return [self._start_one(need, excluded_nodes, node) for node in placement.spread(count, room)]

    def _start_one(self, need: Need, excluded_nodes: frozenset[str], where: str | None) -> _Worker:
        """``where`` is a condition on the node's id, as Ray's label selectors have it."""
        is_for_graphs, number, now = need.pool.is_for_graphs, next(self._ids), self._clock.now()
        name = f"{'graph' if is_for_graphs else 'compile'}-{number}"
        actor = _RemoteActor.options(
            num_cpus=0 if is_for_graphs else 1,
            max_concurrency=4 if is_for_graphs else 2,
            runtime_env=json.loads(need.runtime_env),
            memory=need.pool.memory or None,
            resources={NODE_MARK: 0.001} if self._has_marked_nodes else None,
            label_selector={"ray.io/node-id": where} if where else None,
        ).remote(name)
        self._workers[number] = worker = _Worker(number, name, actor, need.pool, excluded_nodes, now, now)
        worker.is_for_marked_nodes = self._has_marked_nodes
        worker.placed_on = where if is_for_graphs else None
        spawn(self._prepare(worker, need))
        return worker

    async def _prepare(self, worker: _Worker, need: Need) -> None:
        try:
            node, problem = await worker.actor.prepare.remote(need.toolchain)
        except RayError as error:
            if worker.id in self._workers:
                self._failed_starts[need.pool] = (self._clock.now(), str(error))
                self._remove(worker, str(error))
            return
        if worker.id not in self._workers:
            return
        self._failed_starts.pop(need.pool, None)
        worker.node = node
        worker.used_at = worker.heard_at = self._clock.now()
        if problem is not None and problem.verdict is Verdict.UNFIT:
            self._queue.mark_unfit(need, node, problem)
        self._queue.add_worker(worker.id, worker.pool, node)
        self.dispatch()
        self._on_change()

    async def _build(self, worker: _Worker, assignment: Assignment) -> None:
        worker.used_at, worker.runs = self._clock.now(), worker.runs + 1
        # Two results, so that the files go to the sidecars without being unpacked here.
        reply, archives = worker.actor.build.remote(assignment.jobs, assignment.timeout_s, worker.runs)
        if worker.pool.is_for_graphs:
            spawn(self._relay_progress(worker, worker.runs))
        try:
            outcomes = await reply
        except RayError as error:
            self._remove(
                worker, str(error), Verdict.CRASHED if isinstance(error, OutOfMemoryError) else Verdict.LOST
            )
            return
        if worker.id in self._workers:
            worker.used_at = worker.heard_at = self._clock.now()
            self._queue.finish(worker.id, [replace(it, worker=worker.name) for it in outcomes], archives)
            self.dispatch()

    async def _relay_progress(self, worker: _Worker, run: int) -> None:
        def is_running() -> bool:
            return worker.runs == run and self._queue.is_busy(worker.id)

        self._running_graphs += 1
        with contextlib.suppress(RayError):  # The build's own error says more.
            while is_running():
                if (parts := await worker.actor.progress.remote(run)) and is_running():
                    self._queue.report(worker.id, parts)
                await asyncio.sleep(self._running_graphs / _MOST_PROGRESS_CALLS_A_SECOND)
        self._running_graphs -= 1

    async def _ping(self, worker: _Worker) -> None:
        try:
            await worker.actor.ping.remote()
        except RayError as error:
            if not self._queue.is_busy(worker.id):  # Otherwise the build's own error says more.
                self._remove(worker, str(error))
        else:
            worker.heard_at = self._clock.now()
        worker.pinged_at = None

    def _remove(self, worker: _Worker, why: str, verdict: Verdict = Verdict.LOST) -> None:
        if self._workers.pop(worker.id, None) is None:
            return
        # ray.kill can block on a frozen node.
        asyncio.get_running_loop().run_in_executor(None, ray.kill, worker.actor)
        if worker.node is not None:
            host = self._hosts.get(worker.node, worker.node)
            self._queue.remove_worker(worker.id, Outcome(verdict, host, detail=why))
            self.dispatch()
            self._on_change()
        elif not worker.placed_on:
            self._withdrawn_at = [*self._just_withdrawn(), self._clock.now()]
