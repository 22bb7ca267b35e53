import subprocess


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
