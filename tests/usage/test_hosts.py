"""A new process, on hosts that lack something."""

import os
import sys

import pytest

COMPILE = """
import sys, torch
x = torch.randn(100)
torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1, backend="raycompile")(x), x.sin() + 1)
assert "ray" not in sys.modules
import raycompile
stats = raycompile.stats()
"""


@pytest.mark.slow
def test_a_host_with_one_core_uses_the_cluster(run_python):
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}])"
    run_python(f"{pin}{COMPILE}assert (stats.compiled_remote, stats.compiled_local) == (1, 0)")


@pytest.mark.slow
def test_one_compile_thread_starts_nothing(run_python):
    checks = """
import psutil
assert not psutil.Process().children()
assert (stats.compiled_remote, stats.fallback_reasons) == (0, {"compile_threads_is_1": 1})
"""
    run_python(
        COMPILE + checks, TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS="0"
    )


@pytest.mark.slow
def test_without_triton_a_cpu_model_compiles_quietly(run_python):
    block = "import sys; sys.modules['triton'] = None"
    done = run_python(f"{block}{COMPILE}assert stats.compiled_remote == 1", sys.executable, "-Wignore")
    # torch has its own say on such a host, as it has with backend="inductor".
    assert [line for line in done.stderr.splitlines() if "torch/utils/" not in line] == []


@pytest.mark.slow
def test_without_triton_a_gpu_model_gets_one_clear_error(run_python):
    script = """
        import pytest, sys
        sys.modules["triton"] = None
        from tests.support import fake_gpu, kernels
        fake_gpu.install_device(pytest.MonkeyPatch())
        with pytest.raises(Exception, match="Cannot find a working triton installation"):
            fake_gpu.compile_only(kernels.pointwise, (100,))
    """
    assert "raycompile" not in run_python(script).stderr


@pytest.mark.slow
def test_a_torch_whose_core_has_changed_compiles_as_stock(run_python):
    change = """
from torch._inductor import async_compile, config
config.cpp_cache_precompile_headers = False
wait = async_compile.AsyncCompile.wait
async_compile.AsyncCompile.wait = lambda self, renamed: wait(self, renamed)
"""
    checks = 'assert stats.compiled_remote == 0 and stats.fallback_reasons == {"unsupported_torch": 1}\n'
    done = run_python(change + COMPILE + checks + COMPILE, RAYCOMPILE_FALLBACK="1")
    assert done.stderr.count("raycompile: compiling as stock Inductor does") == 1
    assert "AsyncCompile.wait has changed" in done.stderr
