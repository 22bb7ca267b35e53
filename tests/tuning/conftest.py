import pytest
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.support.fake_timing import TimingLog


@pytest.fixture
def timing_log(cluster):
    (timing_log := TimingLog(cluster.folder)).reset()
    yield timing_log
    timing_log.reset()


@pytest.fixture
def loaded(monkeypatch):
    """The kernels of the graphs, as they are loaded."""
    found = []
    original = CachingAutotuner.precompile

    def precompile(kernel, *args, **kwargs):
        original(kernel, *args, **kwargs)
        if "fused" in kernel.fn.__name__:
            found.append(kernel)

    monkeypatch.setattr(CachingAutotuner, "precompile", precompile)
    return found
