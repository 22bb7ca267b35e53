"""Workers that only sleep, and ranks that only ask, around the real coordinator on a real Ray."""

import asyncio
import itertools
import os
import time
from types import SimpleNamespace

import psutil
import ray

from raycompile.cluster.coordinator import fleet
from raycompile.cluster.coordinator.coordinator import Coordinator
from raycompile.cluster.sidecar.main import MOST_A_CALL
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import GraphBuild, Job, Outcome, TritonBuild, Verdict
from raycompile.jobs.places import Places
from raycompile.jobs.protocol import ClusterSpec, Finished, Hello, Priority, Submit
from raycompile.jobs.store_spec import StoreSpec
from raycompile.jobs.toolchain import Toolchain

TOOLCHAIN = Toolchain("triton", (), (), Places.here())
_STORE = StoreSpec("", True, 0)
_CORES_A_NODE = 64
_SOURCE_BYTES = 4000
_RESULT_BYTES = 50_000
_GRAPH_BYTES = 60_000
_GRAPH_RESULT_BYTES = 300_000


@ray.remote(num_cpus=0, max_concurrency=100_000)
class Sleepers:
    """Stands in for any number of compile or graph actors. A job's name is how long it takes."""

    def __init__(self):
        self._numbers = itertools.count()
        self._spans = []

    async def prepare(self, toolchain):
        workers_a_node = _CORES_A_NODE // (2 if toolchain.kind == "graph" else 1)
        return f"node{next(self._numbers) // workers_a_node}", None

    @ray.method(num_returns=2)
    async def build(self, jobs, _timeout_s):
        seconds = [float(job.name) for job in jobs]
        self._spans.append((time.time(), sum(seconds), len(jobs)))
        await asyncio.sleep(sum(seconds))
        return [Outcome(Verdict.BUILT, "simulated", it) for it in seconds], [
            bytes(_GRAPH_RESULT_BYTES if it.is_graph else _RESULT_BYTES) for it in jobs
        ]

    async def progress(self):
        return (bytes(_SOURCE_BYTES),)

    async def ping(self):
        pass

    async def spans(self):
        return self._spans


@ray.remote(num_cpus=0, max_concurrency=100_000)
class MeasuredCoordinator(Coordinator):
    def __init__(self, sleepers, cores):
        self._simulated = [
            {"NodeID": f"node{start // _CORES_A_NODE}", "NodeManagerHostname": "simulated", "Alive": True}
            | {"Resources": {"CPU": min(_CORES_A_NODE, cores - start), "memory": 2**39}}
            for start in range(0, cores, _CORES_A_NODE)
        ]
        fleet._MAX_PENDING = 0
        fleet._RemoteActor = SimpleNamespace(
            options=lambda **_: SimpleNamespace(remote=lambda _name: sleepers)
        )
        fleet.ray = SimpleNamespace(kill=lambda _actor: None)
        super().__init__()

    def _set_nodes(self, _nodes):
        super()._set_nodes(self._simulated)

    async def usage(self):
        """Its CPU seconds, and its peak resident bytes."""
        with open("/proc/self/status") as lines:
            peak = next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
        return sum(psutil.Process().cpu_times()[:2]), 1024 * peak


def job(key, seconds):
    build = TritonBuild(key.ljust(_SOURCE_BYTES), "", "", "kernel", b"", key)
    return Job(key, repr(seconds), TOOLCHAIN, build)


def graph_job(key, seconds):
    tools = Toolchain("graph", (), (), TOOLCHAIN.asker, memory=3 * 2**29)
    return Job(key, repr(seconds), tools, GraphBuild(key.encode().ljust(_GRAPH_BYTES), ""))


async def rank(coordinator, jobs, max_workers, stored):
    """Asks as a sidecar does for what is not `stored`, and fetches nothing. Returns its longest poll."""
    name = os.urandom(8).hex()
    await coordinator.join.remote(name, Hello(ClusterSpec(), None, "{}"), "", True)

    missing, silences = set(range(len(jobs))), [0.0]

    async def ask():
        for start in range(0, len(jobs), MOST_A_CALL):
            numbered = list(enumerate(jobs[start : start + MOST_A_CALL], start))
            missing.difference_update(ticket for ticket, it in numbered if it.key in stored)
            asks = [
                Submit(ticket, it, Destination(""), Priority.NEEDED, 600, max_workers, _STORE)
                for ticket, it in numbered
                if ticket in missing
            ]
            await coordinator.send.remote(name, asks)

    async def listen():
        while missing:
            asked_at = time.monotonic()
            notices = await coordinator.poll.remote(name)
            silences.append(time.monotonic() - asked_at)
            for notice in notices:
                if isinstance(notice, Finished):
                    missing.remove(notice.ticket)
                    stored.add(jobs[notice.ticket].key)

    await asyncio.gather(ask(), listen())
    await coordinator.leave.remote(name)
    return max(silences)
