"""The one detached actor of a cluster and release. It holds nothing that clients cannot send again."""

import asyncio
import contextlib
import gc
import os
import traceback
from collections import Counter
from dataclasses import dataclass, field

import ray

from raycompile.cluster.coordinator import metrics, node_checks
from raycompile.cluster.coordinator.fleet import Fleet
from raycompile.cluster.coordinator.ray_types import ActorHandle, NodeInfo
from raycompile.cluster.coordinator.tasks import spawn
from raycompile.cluster.coordinator.tuning_fleet import MARK
from raycompile.cluster.coordinator.tuning_service import TuningService
from raycompile.cluster.scheduling.queue import Need, Queue
from raycompile.cluster.scheduling.recent_results import RecentResults
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import (
    WARM_WORKERS,
    Answer,
    Call,
    Cancel,
    CounterUpdate,
    Finished,
    Hello,
    Notice,
    Promote,
    Reply,
    Request,
    StartWorkers,
    Status,
    Submit,
)
from raycompile.jobs.questions import CheckNodes, DescribeCluster, Question
from raycompile.jobs.toolchain import Toolchain
from raycompile.store.service import StoreService
from raycompile.system.clock import AwakeClock

_TICK_S = 0.2
_NODES_EVERY_S = 2.0
_DEMAND_EVERY_S = 0.3
_POLL_S = 1.0
_CLIENT_SILENT_S = 15.0
_UNUSED_S = 600.0

# At Python's default of 700, the collector takes a fifth of a busy coordinator's time.
_GC_THRESHOLD = 50_000

ON_THE_HEAD = {
    "num_cpus": 0,
    "resources": {"node:__internal_head__": 0.001},
    "scheduling_strategy": "DEFAULT",
}

WARM_S = 20.0


@dataclass
class _ClientState:
    """What the coordinator keeps for one connected client."""

    name: str
    pool: str
    node: str
    heard_at: float
    outbox: list[Notice] = field(default_factory=list)
    has_notices: asyncio.Event = field(default_factory=asyncio.Event)

    warm: dict[Toolchain, tuple[int, float]] = field(default_factory=dict)
    """For each toolchain that the client has used: how many workers to keep ready, and until when."""

    header: Job | None = None
    counts: Counter[str] = field(default_factory=Counter)


class Coordinator:
    """Takes requests from sidecars, and connects them to the queue, the fleet and the tuning service."""

    def __init__(self) -> None:
        gc.freeze()
        gc.set_threshold(_GC_THRESHOLD)
        self._clock = AwakeClock()
        self._clients: dict[str, _ClientState] = {}
        self._queue = Queue(self._notify)
        self._fleet = Fleet(self._queue, self._clock, self._wake_all)
        self._tuning = TuningService(self._clock)
        self._store_service: ActorHandle = None
        self._recent = RecentResults()
        self._set_nodes(ray.nodes())
        self._maintenance: asyncio.Future[tuple[None, None, None]] | None = None

    def __repr__(self) -> str:
        return "raycompile coordinator"

    async def join(self, client: str, hello: Hello, node: str, is_private: bool) -> ActorHandle:
        """Register a client. Returns the StoreService actor, or None on a private instance."""
        if not is_private and self._store_service is None:
            self._store_service = (
                ray.remote(StoreService).options(**ON_THE_HEAD, max_restarts=-1, max_concurrency=32).remote()
            )
        if self._maintenance is None:
            self._maintenance = asyncio.gather(self._maintain(), self._follow_nodes(), self._yield_cpus())
            self._maintenance.add_done_callback(_exit)
        self._clients[client] = state = _ClientState(hello.name, hello.runtime_env, node, self._clock.now())
        state.has_notices.set()
        self._queue.add_client(client, hello.runtime_env)
        return self._store_service

    async def leave(self, client: str) -> None:
        if self._clients.pop(client, None):
            self._queue.drop_client(client)
            self._recent.drop_client(client)
            spawn(self._tuning.drop_client(client))
            used = {
                Need(state.pool, toolchain) for state in self._clients.values() for toolchain in state.warm
            }
            for need in self._queue.unfit.keys() - used:
                del self._queue.unfit[need]

    async def send(self, client: str, requests: list[Request]) -> None:
        state = self._heard_from(client)
        until = (now := self._clock.now()) + WARM_S
        self._tuning.heard_from(client)
        for request in requests:
            match request:
                case StartWorkers(toolchain, workers, header):
                    state.header = header or state.header
                    state.warm[toolchain] = (workers, until)
                    state.has_notices.set()
                    self._scale()
                case Submit():
                    usual = 1 if request.job.is_graph else WARM_WORKERS
                    workers, _ = state.warm.get(request.job.toolchain, (usual, until))
                    state.warm[request.job.toolchain] = (min(workers, request.max_workers), until)
                    if finished := self._recent.on_submit(client, request, now):
                        self._notify(client, finished)
                    else:
                        self._queue.submit(client, request)
                case Promote(ticket, priority):
                    self._queue.promote(client, ticket, priority)
                case Cancel(ticket):
                    self._queue.cancel(client, ticket)
                    self._recent.on_cancel(client, ticket)
                case Answer():
                    self._fleet.pass_on(client, request)
                case CounterUpdate(increments):
                    state.counts.update(increments)
                    metrics.count(increments)
                case Call():
                    spawn(self._reply(client, state, request))
        self._fleet.dispatch()

    async def poll(self, client: str) -> list[Notice]:
        """The client's notices and a Status. Returns as soon as there are any, or after a second."""
        state = self._heard_from(client)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(state.has_notices.wait(), _POLL_S)
        state.has_notices.clear()
        notices, state.outbox = state.outbox, []
        return [*notices, self._status(state)]

    async def _reply(self, client: str, state: _ClientState, call: Call) -> None:
        try:
            reply = Reply(call.number, await self._answer(client, state, call.question))
        except Exception as error:  # The client goes on without an answer, and reports the error.
            reply = Reply(call.number, error=f"{type(error).__name__}: {error}")
        if client in self._clients:
            self._notify(client, reply)

    async def _answer(self, client: str, state: _ClientState, question: Question[object]) -> object:
        if isinstance(question, DescribeCluster):
            return self._describe_cluster(client)
        if isinstance(question, CheckNodes):
            return await node_checks.check(self._nodes, state.pool, question)
        return await self._tuning.answer(client, state.pool, state.node, question)

    def _describe_cluster(self, asker: str) -> dict[str, object]:
        resources = {"cpus": "CPU", "gpus": "GPU", "tuning_gpus": MARK}
        return {
            "address": ray.get_runtime_context().gcs_address,
            "ray": ray.__version__,
            "is_private": self._store_service is None,
            "nodes": [
                {"host": node["NodeManagerHostname"], "address": node["NodeManagerAddress"]}
                | {name: int(node["Resources"].get(resource, 0)) for name, resource in resources.items()}
                for node in self._nodes
                if node["Alive"]
            ],
            "actors": self._fleet.describe() + self._tuning.tuners.describe(),
            "queue": self._queue.sizes(),
            "clients": [
                {
                    "name": state.name,
                    "open_jobs": self._queue.open_jobs(client),
                    "counts": dict(state.counts),
                }
                for client, state in self._clients.items()
                if client != asker
            ],
        }

    def _set_nodes(self, nodes: list[NodeInfo]) -> None:
        self._nodes = nodes
        self._fleet.set_nodes(nodes)
        self._tuning.tuners.set_nodes(nodes)

    def _heard_from(self, client: str) -> _ClientState:
        """Note that the client is alive, and return its state."""
        if client not in self._clients:
            raise LookupError("the coordinator had given this client up for dead")
        state = self._clients[client]
        state.heard_at = self._clock.now()
        return state

    def _status(self, state: _ClientState) -> Status:
        needs = [Need(state.pool, toolchain) for toolchain in state.warm]
        return Status(
            workers={need.toolchain: self._queue.workers_for(need) for need in needs},
            workers_here=self._queue.workers_on(state.node),
            unfit={need.toolchain: why for need in needs if (why := self._fleet.unfit_everywhere(need))},
            trouble=self._fleet.trouble(state.pool),
            has_spare_cores=self._fleet.has_spare_cores(state.node),
        )

    def _notify(self, client: str, notice: Notice) -> None:
        if isinstance(notice, Finished):
            self._recent.on_finished(client, notice, self._clock.now())
        self._clients[client].outbox.append(notice)
        self._clients[client].has_notices.set()

    def _wake_all(self) -> None:
        for state in self._clients.values():
            state.has_notices.set()

    def _scale(self) -> None:
        now = self._clock.now()
        warm: Counter[Need] = Counter()
        headers: dict[tuple[Need, str], Job] = {}
        for state in self._clients.values():
            for toolchain, (count, until) in state.warm.items():
                if now < until:
                    need = Need(state.pool, toolchain)
                    warm[need] = max(warm[need], count)
                    if state.header is not None and state.header.toolchain == toolchain:
                        headers[need, state.header.key] = state.header
        self._fleet.scale(warm)
        for (need, _), header in headers.items():
            self._fleet.precompile(need, header)

    async def _maintain(self) -> None:
        used_at = self._clock.now()
        while (now := self._clock.now()) - used_at < _UNUSED_S:
            for client, state in list(self._clients.items()):
                used_at = now
                if now - state.heard_at > _CLIENT_SILENT_S:
                    await self.leave(client)
            self._fleet.watch()
            self._recent.expire(now)
            self._tuning.tuners.watch()
            self._scale()
            await asyncio.sleep(_TICK_S)
        # Otherwise every release that ever ran would leave an actor on the head node.
        ray.kill(ray.get_runtime_context().current_actor)

    async def _yield_cpus(self) -> None:
        while True:
            await asyncio.sleep(_DEMAND_EVERY_S)
            await self._fleet.yield_cpus()

    async def _follow_nodes(self) -> None:
        while True:
            await asyncio.sleep(_NODES_EVERY_S)
            self._set_nodes(await asyncio.to_thread(ray.nodes))
            metrics.gauge(
                clients=len(self._clients),
                actors=len(self._fleet),
                **{f"jobs_{name}": count for name, count in self._queue.sizes().items()},
            )


def _exit(maintenance: "asyncio.Future[tuple[None, None, None]]") -> None:
    """Exit when maintenance stops, or the coordinator would look alive and do nothing. Clients replace it."""
    if error := maintenance.exception():
        traceback.print_exception(error)
    os._exit(1)
