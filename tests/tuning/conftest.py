import pytest
from torch._inductor.runtime.triton_heuristics import CachingAutotuner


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
