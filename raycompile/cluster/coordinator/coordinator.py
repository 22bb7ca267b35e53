"""The one detached actor of a cluster and release. It holds nothing that clients cannot send again."""

import asyncio
import contextlib
import gc
import os
import traceback
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import ray

from raycompile.cluster.coordinator import metrics, node_checks
from raycompile.cluster.coordinator.fleet import Fleet
from raycompile.cluster.coordinator.tasks import spawn
from raycompile.cluster.coordinator.tuning_fleet import MARK
from raycompile.cluster.coordinator.tuning_service import TuningService
from raycompile.cluster.scheduling.queue import Need, Queue
from raycompile.cluster.scheduling.recent_results import RecentResults
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import (
    WARM_WORKERS,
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
_POLL_S = 1.0
_CLIENT_SILENT_S = 15.0
_UNUSED_S = 600.0

# At Python's default of 700, the collector takes a fifth of a busy coordinator's time.
_OBJECTS_A_COLLECTION = 50_000

ON_THE_HEAD = {
    "num_cpus": 0,
    "resources": {"node:__internal_head__": 0.001},
    "scheduling_strategy": "DEFAULT",
}

WARM_S = 20.0


@dataclass
class _ClientState:
    name: str
    pool: str
    node: str
    heard_at: float
    outbox: list[Notice] = field(default_factory=list)
    has_news: asyncio.Event = field(default_factory=asyncio.Event)

    warm: dict[Toolchain, tuple[int, float]] = field(default_factory=dict)
    """Each toolchain that it has used: how many workers to keep ready, and until when."""

    header: Job | None = None
    counts: Counter[str] = field(default_factory=Counter)


class Coordinator:
    def __init__(self) -> None:
        gc.freeze()
        gc.set_threshold(_OBJECTS_A_COLLECTION)
        self._clock = AwakeClock()
        self._members: dict[str, _ClientState] = {}
        self._queue = Queue(self._notify)
        self._fleet = Fleet(self._queue, self._clock, self._wake_all)
        self._tuning = TuningService(self._clock)
        self._store_service: Any = None
        self._recent = RecentResults()
        self._set_nodes(ray.nodes())
        self._upkeep: asyncio.Future[tuple[None, None]] | None = None

    def __repr__(self) -> str:
        return "raycompile coordinator"

    async def join(self, client: str, hello: Hello, node: str, is_private: bool) -> Any:
        """Returns the actor that reads and writes stores on this node's disk."""
        if not is_private and self._store_service is None:
            self._store_service = (
                ray.remote(StoreService).options(**ON_THE_HEAD, max_restarts=-1, max_concurrency=32).remote()
            )
        if self._upkeep is None:
            self._upkeep = asyncio.gather(self._keep_up(), self._follow_nodes())
            self._upkeep.add_done_callback(_exit)
        self._members[client] = member = _ClientState(hello.name, hello.runtime_env, node, self._clock.now())
        member.has_news.set()
        self._queue.add_client(client, hello.runtime_env)
        return self._store_service

    async def leave(self, client: str) -> None:
        if self._members.pop(client, None):
            self._queue.drop_client(client)
            self._recent.drop_client(client)
            spawn(self._tuning.drop_client(client))
            used = {
                Need(member.pool, toolchain) for member in self._members.values() for toolchain in member.warm
            }
            for need in self._queue.unfit.keys() - used:
                del self._queue.unfit[need]

    async def send(self, client: str, requests: list[Request]) -> None:
        member = self._member(client)
        until = (now := self._clock.now()) + WARM_S
        self._tuning.heard_from(client)
        for request in requests:
            match request:
                case StartWorkers(toolchain, workers, header):
                    member.header = header or member.header
                    member.warm[toolchain] = (workers, until)
                    member.has_news.set()
                    self._scale()
                case Submit():
                    workers, _ = member.warm.get(request.job.toolchain, (WARM_WORKERS, until))
                    member.warm[request.job.toolchain] = (min(workers, request.max_workers), until)
                    if finished := self._recent.on_ask(client, request, now):
                        self._notify(client, finished)
                    else:
                        self._queue.ask(client, request)
                case Promote(ticket, priority):
                    self._queue.promote(client, ticket, priority)
                case Cancel(ticket):
                    self._queue.cancel(client, ticket)
                    self._recent.on_cancel(client, ticket)
                case CounterUpdate(news):
                    member.counts.update(news)
                    metrics.count(news)
                case Call():
                    spawn(self._reply(client, member, request))
        self._fleet.dispatch()

    async def poll(self, client: str) -> list[Notice]:
        """The client's news, as soon as there is any, and within a second in any case."""
        member = self._member(client)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(member.has_news.wait(), _POLL_S)
        member.has_news.clear()
        notices, member.outbox = member.outbox, []
        return [*notices, self._status(member)]

    async def _reply(self, client: str, member: _ClientState, call: Call) -> None:
        try:
            reply = Reply(call.number, await self._answer(client, member, call.question))
        except Exception as error:  # The client then does without, and says why.
            reply = Reply(call.number, error=f"{type(error).__name__}: {error}")
        if client in self._members:
            self._notify(client, reply)

    async def _answer(self, client: str, member: _ClientState, question: Question[object]) -> object:
        if isinstance(question, DescribeCluster):
            return self._describe_cluster(client)
        if isinstance(question, CheckNodes):
            return await node_checks.inspect(self._nodes, member.pool, question)
        return await self._tuning.answer(client, member.pool, member.node, question)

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
                    "name": member.name,
                    "open_jobs": self._queue.open_jobs(client),
                    "counts": dict(member.counts),
                }
                for client, member in self._members.items()
                if client != asker
            ],
        }

    def _set_nodes(self, nodes: list[dict[str, Any]]) -> None:
        self._nodes = nodes
        self._fleet.set_nodes(nodes)
        self._tuning.tuners.set_nodes(nodes)

    def _member(self, client: str) -> _ClientState:
        if client not in self._members:
            raise LookupError("the coordinator had given this client up for dead")
        member = self._members[client]
        member.heard_at = self._clock.now()
        return member

    def _status(self, member: _ClientState) -> Status:
        needs = [Need(member.pool, toolchain) for toolchain in member.warm]
        return Status(
            workers={need.toolchain: self._queue.workers_for(need) for need in needs},
            workers_here=self._queue.workers_on(member.node),
            unfit={need.toolchain: why for need in needs if (why := self._fleet.unfit_everywhere(need))},
            trouble=self._fleet.trouble(member.pool),
        )

    def _notify(self, client: str, notice: Notice) -> None:
        if isinstance(notice, Finished):
            self._recent.on_finished(client, notice, self._clock.now())
        self._members[client].outbox.append(notice)
        self._members[client].has_news.set()

    def _wake_all(self) -> None:
        for member in self._members.values():
            member.has_news.set()

    def _scale(self) -> None:
        now = self._clock.now()
        warm: Counter[Need] = Counter()
        headers: dict[tuple[Need, str], Job] = {}
        for member in self._members.values():
            for toolchain, (count, until) in member.warm.items():
                if now < until:
                    need = Need(member.pool, toolchain)
                    warm[need] = max(warm[need], count)
                    if member.header is not None and member.header.toolchain == toolchain:
                        headers[need, member.header.key] = member.header
        self._fleet.scale(warm)
        for (need, _), header in headers.items():
            self._fleet.precompile(need, header)

    async def _keep_up(self) -> None:
        used_at = self._clock.now()
        while (now := self._clock.now()) - used_at < _UNUSED_S:
            for client, member in list(self._members.items()):
                used_at = now
                if now - member.heard_at > _CLIENT_SILENT_S:
                    await self.leave(client)
            self._fleet.watch()
            self._recent.expire(now)
            self._tuning.tuners.watch()
            self._scale()
            await asyncio.sleep(_TICK_S)
        # Otherwise every release that ever ran would leave an actor on the head node.
        ray.kill(ray.get_runtime_context().current_actor)

    async def _follow_nodes(self) -> None:
        while True:
            await asyncio.sleep(_NODES_EVERY_S)
            self._set_nodes(await asyncio.to_thread(ray.nodes))
            metrics.gauge(
                clients=len(self._members),
                actors=len(self._fleet),
                **{f"jobs_{state}": count for state, count in self._queue.sizes().items()},
            )


def _exit(upkeep: "asyncio.Future[tuple[None, None]]") -> None:
    """A coordinator without upkeep would look alive and do nothing. Clients replace a dead one."""
    if error := upkeep.exception():
        traceback.print_exception(error)
    os._exit(1)
