"""Timings that another process disturbed. The GPU and its load are simulated."""

import pytest
import torch
from torch._inductor.runtime import benchmarking

import raycompile
from raycompile.tuning import timing_checks
from tests.support import kernels
from tests.support.fake_gpu import DESCEND, compile_only, tune_only

pytestmark = pytest.mark.usefixtures("fake_h100", "on_cluster")

BUSY = "from raycompile.tuning import gpu_load; gpu_load.is_shared = lambda: True"


@pytest.fixture
def stored(tmp_path):
    """Returns a function that counts the store's entries of a kind."""
    raycompile.configure(store=tmp_path / "store")

    def count(kind):
        raycompile.shutdown()
        return len(list(tmp_path.glob(f"store/v1/{kind}/*/*")))

    return count


@pytest.mark.parametrize(
    "tune", [lambda: tune_only({}), lambda: compile_only(torch.sin, (4096,), options=DESCEND)]
)
def test_they_reach_the_store_by_no_way(timing_log, stored, empty_caches, tune):
    """Not through another rank, which takes them from the coordinator, nor through the local cache."""
    timing_log.set_fault(BUSY)
    tune()
    assert raycompile.stats().decisions_made == 1
    assert raycompile.stats().fallback_reasons["graph_has_untrusted_timing"]
    timing_log.set_fault("")

    folder = empty_caches(on_the_cluster_too=False)
    tune()
    assert raycompile.stats().decisions_joined == 1
    assert (stored("tuning"), stored("graphs")) == (0, 0)
    shared_timings = [file for file in folder.glob("cache/*") if not file.suffix]
    assert shared_timings + list(folder.glob("*/*.best_config")) == []

    empty_caches()
    tune()
    assert stored("tuning") == 1
    assert stored("graphs")


def test_a_timing_of_inductors_own_counts_too(stored, monkeypatch):
    def time_something(graph):
        # The timer itself needs a GPU, so this gives the hook another.
        timing_checks._time(lambda *args: 1.0, benchmarking.benchmarker, lambda: None)

    monkeypatch.setattr(timing_checks.gpu_load, "is_shared", lambda: True)
    monkeypatch.setattr(
        "torch._inductor.compile_fx.post_grad_passes", lambda graph, *_: time_something(graph)
    )
    compile_only(kernels.pointwise, (4096,))
    assert stored("graphs") == 0


def test_a_graph_that_holds_none_is_stored_although_the_gpu_is_busy(
    stored, loaded, monkeypatch, empty_caches
):
    folder = empty_caches()
    monkeypatch.setattr(timing_checks.gpu_load, "is_shared", lambda: True)
    compile_only(kernels.pointwise, (4096,))
    loaded[0].run(stream=0)
    assert raycompile.stats().decisions_made == 1
    compile_only(torch.cos, (4096,))
    assert raycompile.stats().fallback_reasons == {}
    assert (stored("tuning"), list(folder.glob("*/*.best_config"))) == (0, [])
    assert stored("graphs") >= 2
