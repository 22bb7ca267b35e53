import asyncio
import subprocess
from types import SimpleNamespace

from raycompile.cluster import tuners
from raycompile.jobs.job import Verdict
from raycompile.jobs.protocol import Place
from raycompile.jobs.trial import Gpu


def test_the_actor_for_a_borrowed_gpu_may_be_slow_to_start(shop, cluster):
    """The wait for a marked GPU is cut to nothing, so any start outlasts it, as one can on a busy host."""
    script = f"""
import asyncio, ray
from raycompile.clock import AwakeClock
from raycompile.cluster import tuners
from raycompile.jobs.protocol import Place
from raycompile.jobs.trial import Gpu

async def build():
    actors = tuners.Tuners(AwakeClock())
    place = Place(shop.toolchain, Gpu("H100", "0"), may_use_gpu=True)
    seat = await actors.place("rank", "{{}}", ray.get_runtime_context().get_node_id(), place)
    return await actors.measure("rank", seat.tuner, shop.job(7), 120)

tuners._PLACEMENT_S = 0
ray.init({cluster.address!r})
outcome = asyncio.run(build())
assert outcome.verdict is tuners.Verdict.BUILT, outcome
"""
    subprocess.run(shop.script(script), check=True, timeout=200)
    assert [run.node for run in shop.runs(7)] == [cluster.head.name]


def test_a_marked_gpus_actor_stays_while_a_client_has_its_seat(shop, monkeypatch):
    async def model(_tuner):
        return "H100"

    monkeypatch.setattr(tuners.Tuners, "_ask_model", staticmethod(model))
    monkeypatch.setattr(tuners.Tuners, "_get_ready", lambda *_: None)  # No actor is started.

    async def idle_twice():
        actors = tuners.Tuners(clock := SimpleNamespace(now=lambda: 0.0))
        actors.set_nodes([{"Alive": True, "Resources": {tuners.MARK: 1, "GPU": 1}}])
        seat = await actors.place("rank", "{}", "", Place(shop.toolchain, Gpu("H100", "0"), may_use_gpu=True))
        clock.now = lambda: 1000.0
        actors.watch()
        assert len(actors.survey()) == 1
        await actors.reclaim("rank")
        clock.now = lambda: 2000.0
        actors.watch()
        assert actors.survey() == []
        assert (await actors.measure("rank", seat.tuner, shop.job(1), 1)).verdict is Verdict.LOST

    asyncio.run(idle_twice())
