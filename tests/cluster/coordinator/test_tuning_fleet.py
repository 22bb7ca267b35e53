import asyncio
import subprocess
from types import SimpleNamespace

from raycompile.cluster.coordinator import tuning_fleet
from raycompile.cluster.coordinator.actors import TuningActor
from raycompile.jobs.job import Verdict
from raycompile.jobs.questions import RequestTuner
from raycompile.jobs.trial import Gpu


def test_the_actor_for_a_borrowed_gpu_may_be_slow_to_start(tiny_jobs, cluster):
    """The wait for a marked GPU is cut to nothing, so any start outlasts it, as one can on a busy host."""
    script = f"""
import asyncio, ray
from raycompile.system.clock import AwakeClock
from raycompile.cluster.coordinator import tuning_fleet
from raycompile.jobs.questions import RequestTuner
from raycompile.jobs.trial import Gpu

async def build():
    actors = tuning_fleet.TuningFleet(AwakeClock())
    place = RequestTuner(tiny_jobs.toolchain, Gpu("H100", "0"), may_use_gpu=True)
    handle = await actors.assign("rank", "{{}}", ray.get_runtime_context().get_node_id(), place)
    return await actors.measure("rank", handle.tuner, tiny_jobs.job(7), 120)

tuning_fleet._PLACEMENT_S = 0
ray.init({cluster.address!r})
outcome = asyncio.run(build())
assert outcome.verdict is tuning_fleet.Verdict.BUILT, outcome
"""
    subprocess.run(tiny_jobs.script(script), check=True, timeout=200)
    assert [run.node for run in tiny_jobs.runs(7)] == [cluster.head.name]


def test_a_marked_gpus_actor_stays_while_a_client_has_its_seat(tiny_jobs, monkeypatch):
    async def model(_tuner):
        return "H100"

    monkeypatch.setattr(tuning_fleet.TuningFleet, "_ask_model", staticmethod(model))
    monkeypatch.setattr(tuning_fleet.TuningFleet, "_get_ready", lambda *_: None)  # No actor is started.

    async def idle_twice():
        actors = tuning_fleet.TuningFleet(clock := SimpleNamespace(now=lambda: 0.0))
        actors.set_nodes([{"Alive": True, "Resources": {tuning_fleet.MARK: 1, "GPU": 1}}])
        handle = await actors.assign(
            "rank", "{}", "", RequestTuner(tiny_jobs.toolchain, Gpu("H100", "0"), may_use_gpu=True)
        )
        clock.now = lambda: 1000.0
        actors.watch()
        assert len(actors.describe()) == 1
        await actors.reclaim("rank")
        clock.now = lambda: 2000.0
        actors.watch()
        assert actors.describe() == []
        assert (await actors.measure("rank", handle.tuner, tiny_jobs.job(1), 1)).verdict is Verdict.LOST

    asyncio.run(idle_twice())


CUDA_WITH_A_MIG_SLICE = """
#include <stdio.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *gpu, int index) { *gpu = 7; return index; }
int cuDeviceGetName(char *name, int size, int gpu) {
    snprintf(name, size, "NVIDIA A100-SXM4-40GB MIG 1g.5gb");
    return gpu != 7;
}
"""


def test_a_marked_mig_slice_has_the_name_that_torch_gives_it(tmp_path, monkeypatch):
    """That is CUDA's. Under the whole GPU's name, the slice would time kernels for whole GPUs."""
    build = ["g++", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=CUDA_WITH_A_MIG_SLICE, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "")  # So that it is put back.
    assert TuningActor("tuning-0", None).model() == "NVIDIA A100-SXM4-40GB MIG 1g.5gb"
