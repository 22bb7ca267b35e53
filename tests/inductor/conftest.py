import pytest
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from tests.support.fake_timing import Stopwatch


@pytest.fixture
def stopwatch(cluster):
    (stopwatch := Stopwatch(cluster.folder)).reset()
    yield stopwatch
    stopwatch.reset()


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
