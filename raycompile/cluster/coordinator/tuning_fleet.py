"""The coordinator's tuning actors: one for each GPU that is marked for tuning, or that a client lends."""

import asyncio
import itertools
import json
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raycompile.cluster.coordinator.actors import TuningActor
from raycompile.cluster.coordinator.ray_types import ActorHandle, NodeInfo, ObjectRef
from raycompile.cluster.coordinator.tasks import spawn
from raycompile.jobs.job import Job, Outcome, Verdict
from raycompile.jobs.questions import RequestTuner, TunerHandle
from raycompile.jobs.toolchain import Toolchain
from raycompile.jobs.trial import Method, Trial
from raycompile.system.clock import AwakeClock

MARK = "raycompile_tuning_gpu"
"""The Ray resource with which an operator says how many of a node's GPUs are for tuning."""

_PLACEMENT_S = 10.0
_START_S = 120.0
_DOWN_S = 60.0
_GPU_SETUP_S = 60.0
_ANSWER_S = 15.0
_IDLE_S = {True: 30.0, False: 120.0}  # By whether the GPU is marked: only then does an idle actor reserve it.
_MAX_TRIES = {Verdict.CRASHED: 2, Verdict.LOST: 3}

_RemoteActor = ray.remote(TuningActor)


@dataclass(eq=False)
class _Tuner:
    """The fleet's record of one GPU and its tuning actor."""

    name: str

    label: str
    """The actor's name in ``raycompile status`` and in reports."""

    gpu: str | None
    """The borrowed GPU, or None for one that Ray reserves."""

    options: dict[str, object]
    used_at: float
    host: str = ""
    asked_at: float = 0.0
    down_until: float = 0.0
    actor: ActorHandle = None
    model: "asyncio.Future[str] | None" = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    lenders: set[str] = field(default_factory=set)

    clients: set[str] = field(default_factory=set)
    """Clients that hold a TunerHandle for this actor. They may build for a long time before a trial."""

    prepared: Toolchain | None = None
    unfit: set[Toolchain] = field(default_factory=set)

    def start(self) -> ActorHandle:
        if self.actor is None:
            self.actor, self.prepared = (
                _RemoteActor.options(**self.options).remote(self.label, self.gpu),
                None,
            )
        return self.actor

    def stop(self) -> None:
        if self.actor is not None:
            asyncio.get_running_loop().run_in_executor(None, ray.kill, self.actor)
        self.actor = self.prepared = None


class TuningFleet:
    """Assigns tuning actors to clients, and runs one trial at a time on each."""

    def __init__(self, clock: AwakeClock) -> None:
        self._clock = clock
        self._tuners: dict[str, _Tuner] = {}
        self._marked = 0
        self._round_robin = itertools.count()
        self._numbers = itertools.count()

    def set_nodes(self, nodes: list[NodeInfo]) -> None:
        resources = [node["Resources"] for node in nodes if node["Alive"]]
        self._marked = sum(int(min(node.get(MARK, 0), node.get("GPU", 0))) for node in resources)

    def describe(self) -> list[dict[str, str]]:
        return [
            {"name": tuner.label, "host": tuner.host, "state": "timing" if tuner.lock.locked() else "idle"}
            for tuner in self._tuners.values()
        ]

    def watch(self) -> None:
        for tuner in list(self._tuners.values()):
            if tuner.lenders or tuner.clients or tuner.lock.locked():
                tuner.used_at = self._clock.now()
            elif self._clock.now() - tuner.used_at > _IDLE_S[tuner.gpu is None]:
                self._tuners.pop(tuner.name).stop()

    async def assign(self, client: str, pool: str, node: str, request: RequestTuner) -> TunerHandle | None:
        """Choose the actor for one decision: marked GPUs of the client's model in turn, or else its own."""
        if marked := await self._marked_for(pool, request):
            for tuner in marked:
                self._get_ready(tuner, request)
            tuner = marked[next(self._round_robin) % len(marked)]
            if request.may_use_gpu:
                tuner.clients.add(client)
            return TunerHandle(tuner.name, is_borrowed=False)
        if not node or not request.gpu.name:
            return None
        # The actor reserves no GPU from Ray: it would wait for ever on a trainer, or block a later one.
        here = NodeAffinitySchedulingStrategy(node, soft=False)
        tuner = self._tuner(f"{node} {request.gpu.name}", request.gpu.name, pool, scheduling_strategy=here)
        if request.may_use_gpu:
            tuner.lenders.add(client)
        self._get_ready(tuner, request)
        return TunerHandle(tuner.name, is_borrowed=True)

    async def measure(self, client: str, name: str, job: Job, timeout_s: float) -> Outcome:
        if (tuner := self._tuners.get(name)) is None:
            return Outcome(Verdict.LOST, "", detail="The tuning actor was idle, and has left.")
        async with tuner.lock:
            if tuner.gpu is not None and client not in tuner.lenders:
                return Outcome(Verdict.LOST, "", detail="The GPU is no longer lent.")
            failures: list[Verdict] = []
            # Blame the candidate only for a second crash: the process may have been killed from outside.
            while (outcome := await self._run(tuner, job, timeout_s)).verdict in _MAX_TRIES:
                failures.append(outcome.verdict)
                if failures.count(outcome.verdict) == _MAX_TRIES[outcome.verdict]:
                    break
            return replace(outcome, worker=tuner.label)

    async def reclaim(self, client: str) -> None:
        """End the client's loans. Returns once the GPU's memory is free, unless another rank lends it too."""
        for tuner in self._tuners.values():
            tuner.clients.discard(client)
        lent = [tuner for tuner in self._tuners.values() if client in tuner.lenders]
        for tuner in lent:
            tuner.lenders.remove(client)
        for tuner in lent:
            async with tuner.lock:
                if not tuner.lenders and tuner.prepared is not None:
                    await self._run(
                        tuner, Job("", "rest", tuner.prepared, Trial(Method.RELEASE_GPU)), _GPU_SETUP_S
                    )

    def _tuner(self, name: str, gpu: str | None, pool: str, **options: object) -> _Tuner:
        if name not in self._tuners:
            options |= {"num_cpus": 0, "runtime_env": json.loads(pool)}
            self._tuners[name] = _Tuner(
                name, f"tuning-{next(self._numbers)}", gpu, options, self._clock.now()
            )
        self._tuners[name].used_at = self._clock.now()
        return self._tuners[name]

    async def _marked_for(self, pool: str, request: RequestTuner) -> list[_Tuner]:
        reserve = {"num_gpus": 1, "resources": {MARK: 1}}
        tuners = [self._tuner(f"marked {index}", None, pool, **reserve) for index in range(self._marked)]
        for tuner in tuners:
            if tuner.model is None:
                tuner.model, tuner.asked_at = asyncio.ensure_future(self._ask_model(tuner)), self._clock.now()
        # Wait only briefly for Ray to place each actor, since another job may hold its GPU.
        for tuner in tuners:
            if tuner.model and (wait_s := tuner.asked_at + _PLACEMENT_S - self._clock.now()) > 0:
                await asyncio.wait([tuner.model], timeout=wait_s)
        return [tuner for tuner in tuners if self._suits(tuner, request)]

    def _suits(self, tuner: _Tuner, request: RequestTuner) -> bool:
        is_same_model = (
            tuner.model is not None and tuner.model.done() and tuner.model.result() == request.gpu.model
        )
        return (
            is_same_model and request.toolchain not in tuner.unfit and tuner.down_until <= self._clock.now()
        )

    @staticmethod
    async def _ask_model(tuner: _Tuner) -> str:
        model = await _await_actor(tuner, tuner.start().model.remote(), None)
        return model if isinstance(model, str) else ""

    def _get_ready(self, tuner: _Tuner, request: RequestTuner) -> None:
        async def get_ready() -> None:
            async with tuner.lock:
                if request.may_use_gpu and (tuner.gpu is None or tuner.lenders):
                    await self._run(
                        tuner, Job("", "wake", request.toolchain, Trial(Method.INIT_GPU)), _GPU_SETUP_S
                    )
                else:
                    await self._prepare(tuner, request.toolchain)

        if not tuner.lock.locked() or tuner.prepared is None:
            spawn(get_ready())

    async def _prepare(self, tuner: _Tuner, toolchain: Toolchain) -> Outcome | None:
        """Have the actor import torch, outside any trial's time limit. Returns the failure, if any."""
        if self._clock.now() < tuner.down_until:
            return Outcome(Verdict.LOST, "", detail="The tuning actor cannot be started.")
        problem: Outcome | None = None
        if tuner.prepared != toolchain:
            started_at, actor = self._clock.now(), tuner.start()
            if tuner.gpu is None:  # Its GPU may have been taken. Other actors need nothing from Ray.
                problem = await _await_actor(tuner, actor.ping.remote(), 2 * _PLACEMENT_S)
            problem = problem or await _await_actor(tuner, actor.prepare.remote(toolchain), _START_S)
            tuner.prepared = None if problem else toolchain
            if problem and self._clock.now() - started_at > _PLACEMENT_S:  # Spare later trials the wait.
                tuner.down_until = self._clock.now() + _DOWN_S
        if problem and problem.verdict is Verdict.UNFIT:
            tuner.unfit.add(toolchain)
        return problem

    async def _run(self, tuner: _Tuner, job: Job, timeout_s: float) -> Outcome:
        if problem := await self._prepare(tuner, job.toolchain):
            return problem
        outcome: Outcome = await _await_actor(
            tuner, tuner.actor.time.remote(job, timeout_s), timeout_s + _ANSWER_S
        )
        tuner.host = outcome.host
        if outcome.verdict in (Verdict.CRASHED, Verdict.TIMED_OUT):
            tuner.prepared = None  # It holds no GPU memory now, and may have to import torch again.
        return outcome


async def _await_actor(tuner: _Tuner, call: ObjectRef, timeout_s: float | None) -> Any:
    """The result of an actor's call, or a LOST outcome if the actor died or timed out."""
    try:
        return await asyncio.wait_for(asyncio.wrap_future(call.future()), timeout_s)
    except (RayError, asyncio.TimeoutError) as error:
        tuner.stop()
        return Outcome(Verdict.LOST, "", detail=f"The tuning actor died or did not answer. {error}")
