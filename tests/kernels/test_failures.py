"""What `torch.compile` does, and raises, when builds crash or hang."""

from concurrent.futures.process import BrokenProcessPool

import pytest
import torch
from torch.testing import assert_close

import raycompile
from tests.support import kernels
from tests.support.cluster import free_port
from tests.support.fake_gpu import compile_only, tune_only
from tests.support.tiny_jobs import HANG, SEGFAULT

pytestmark = pytest.mark.usefixtures("on_cluster")


@pytest.mark.any_torch
@pytest.mark.slow
def test_a_crash_in_the_late_backward_names_the_kernel(tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\nif grep -qs "cos(" source*.cpp; then {SEGFAULT}; fi\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    options = {"cpp.cxx": (str(compiler),), "raycompile.fallback": True}
    loss = torch.compile(torch.sin, backend="raycompile", options=options)(
        torch.randn(99, requires_grad=True)
    )
    with pytest.raises(
        Exception, match=r"(?s)Building cpp_\w+ crashed.*raycompile replay.*last words"
    ) as raised:
        loss.sum().backward()
    assert isinstance(getattr(raised.value, "inner_exception", raised.value), BrokenProcessPool)
    assert raycompile.stats().compiled_local == 0


@pytest.mark.slow
def test_with_no_cluster_the_model_still_compiles(warnings_given):
    raycompile.configure(address=f"127.0.0.1:{free_port()}", fallback=True)
    x = torch.randn(100)
    assert_close(torch.compile(kernels.pointwise, backend="raycompile")(x), kernels.pointwise(x))
    assert raycompile.stats().fallback_reasons == {"no_cluster": 1}
    assert len(warnings_given()) == 1


def test_a_triton_crash_is_never_repeated_in_this_process(fake_h100, faulty_ptxas, built_here):
    faulty_ptxas("triton_poi", SEGFAULT)
    with pytest.raises(Exception, match=r"(?s)Building triton_poi_\w+ crashed.*COMPILE_THREADS=1") as raised:
        compile_only(kernels.pointwise, (4096,), options={"raycompile.fallback": True})
    assert isinstance(raised.value.inner_exception, BrokenProcessPool)
    assert built_here == []


@pytest.mark.slow
def test_a_needed_kernel_that_hangs_is_an_error(fake_h100, faulty_ptxas):
    faulty_ptxas("triton_poi", HANG)
    with pytest.raises(Exception, match="took longer than compile_timeout_s=4"):
        compile_only(kernels.pointwise, (4096,), options={"raycompile.compile_timeout_s": 4})


@pytest.mark.slow
def test_a_candidate_that_hangs_is_skipped(fake_h100, faulty_ptxas, warnings_given):
    faulty_ptxas(r"reqntid 64", HANG)
    tune_only({"raycompile.compile_timeout_s": 8})
    assert 0 < raycompile.stats().timeouts == 4 - raycompile.stats().benchmarked_remote < 3
    assert all("skipping a tuning candidate" in warning for warning in warnings_given())
    assert warnings_given()


@pytest.mark.slow
def test_a_candidate_that_hangs_can_stop_the_job(fake_h100, faulty_ptxas):
    faulty_ptxas(r"reqntid 64", HANG)
    with pytest.raises(Exception, match="triton_mm took longer than compile_timeout_s=8"):
        tune_only({"raycompile.compile_timeout_s": 8, "raycompile.on_timeout": "raise"})


def test_a_fault_of_the_cluster_drops_no_candidate(fake_h100):
    raycompile.configure(address=f"127.0.0.1:{free_port()}")
    with pytest.raises(Exception, match="nothing answers"):
        tune_only({})
    assert len(tune_only({"raycompile.fallback": True})) == 3


@pytest.mark.slow
def test_a_kernel_that_workers_cannot_import_is_built_here_with_torch(fake_h100, warnings_given):
    from tests.support.user_kernels import load_one_that_needs_torch

    raycompile.configure(fallback=True)
    raycompile.enable()
    load_one_that_needs_torch()
    assert raycompile.stats().fallback_reasons == {"worker_failed": 1}
    (warning,) = warnings_given()
    assert "compile workers do not import torch" in warning
