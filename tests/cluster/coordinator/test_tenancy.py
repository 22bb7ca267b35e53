"""Sharing a cluster with other work."""

import asyncio
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

import raycompile
from raycompile.cluster.coordinator import demand, fleet
from raycompile.cluster.scheduling.queue import Queue
from tests.support.cluster import eventually, is_alive
from tests.support.tiny_jobs import answer

_OTHER_USER = """
import sys, ray
from ray.util import placement_group
ray.init(sys.argv[1], logging_level="ERROR")
ray.get(ray.remote(lambda: 1).remote() if sys.argv[2] == "task" else placement_group([{"CPU": 1}]).ready())
"""


@pytest.mark.parametrize("kind", ["task", pytest.param("placement group", marks=pytest.mark.slow)])
def test_an_idle_actor_stays_until_someone_waits_for_its_cpu(tiny_jobs, new_cluster, kind):
    """The test's own jobs keep that actor in use every few seconds, so it never ends for being idle."""
    tiny_jobs.address = (cluster := new_cluster(1)).address
    assert answer(tiny_jobs.submit(0)) == 0
    (actor,) = cluster.processes("ray::CompileActor")
    numbers = iter(range(1, 999))
    time.sleep(2.5)
    assert cluster.processes("ray::CompileActor") == [actor]
    with subprocess.Popen(
        [sys.executable, "-c", _OTHER_USER, cluster.address, kind],
        stdout=-1,
        env=os.environ | cluster.client_env,
    ) as other:
        while other.poll() is None and is_alive(actor):
            assert answer(tiny_jobs.submit(number := next(numbers))) == number
            assert number < 12, "the actor kept its CPU"
            time.sleep(2.5)
        assert other.wait(60) == 0
    assert answer(tiny_jobs.submit(999)) == 999


def test_our_own_withdrawn_demand_ends_no_actor(monkeypatch):
    """Ray's report of what waits for a CPU lags behind the end of a pending actor."""
    waiting = SimpleNamespace(num_ready_requests_queued=1, backlog_size=0, shape={"CPU": 1})
    usage = SimpleNamespace(
        batch=[SimpleNamespace(node_id=b"\1", resources_available={})],
        resource_load_by_shape=SimpleNamespace(resource_demands=[waiting]),
        placement_group_load=SimpleNamespace(placement_group_data=[]),
    )
    monkeypatch.setattr(demand, "usage", lambda: usage)
    monkeypatch.setattr(fleet.ray, "kill", lambda actor: None)

    async def withdraw_and_wait():
        actors = fleet.Fleet(queue := Queue(print), clock := SimpleNamespace(now=lambda: 100.0), lambda: None)
        idle, pending = (fleet._Worker(it, "", None, None, frozenset(), 0, 0) for it in range(2))
        idle.node, actors._workers = "01", {0: idle, 1: pending}
        queue.add_worker(idle.id, idle.pool, idle.node)
        actors._remove(pending, "it was idle")
        await actors.yield_cpus()
        assert len(actors) == 1
        clock.now = lambda: 110.0  # By now, it is someone else who waits.
        await actors.yield_cpus()
        assert len(actors) == 0

    asyncio.run(withdraw_and_wait())


@pytest.mark.slow
def test_only_marked_nodes_build(tiny_jobs, new_cluster):
    """The head's mark counts while no marked node has a CPU."""
    cluster = new_cluster(0, '--resources={"raycompile_builder": 1}')
    tiny_jobs.address, plain = cluster.address, cluster.add_node(2)
    build = tiny_jobs.submit(1)
    script = f"""import ray; ray.init({cluster.address!r})
from raycompile.cluster.coordinator import demand
print([dict(it.shape) for it in demand.usage().resource_load_by_shape.resource_demands])"""
    eventually(
        lambda: "raycompile_builder" in subprocess.check_output([sys.executable, "-c", script], text=True)
    )
    marked = cluster.add_node(1, resources={"raycompile_builder": 1})
    assert [answer(it) for it in (build, tiny_jobs.submit(2), tiny_jobs.submit(3))] == [1, 2, 3]
    assert {run.node for run in tiny_jobs.runs()} == {marked.name}
    assert not plain.processes("ray::CompileActor")
    assert raycompile.stats().compiled_local == 0
