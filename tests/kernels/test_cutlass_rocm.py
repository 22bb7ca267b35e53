"""CUDA, HIP and AMD Triton builds on real actors with real compilers. Nothing is run."""

import importlib
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor import config
from torch._inductor.codecache import CUDACodeCache, ROCmCodeCache
from torch._inductor.codegen.cutlass.utils import try_import_cutlass
from torch._inductor.exc import CUDACompileError
from torch._inductor.select_algorithm import AlgorithmSelectorCache

import raycompile
from raycompile.frontend import features
from raycompile.graph.caching import registered
from tests.support import fake_gpu, kernels
from tests.support.checks import assert_all_built_by_actors
from tests.support.gpu_libraries import cutlass_options, rocm_options

pytestmark = pytest.mark.usefixtures("on_cluster")
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

FILL = """
__global__ void fill(float* out) { out[threadIdx.x] = %s; }
extern "C" void launch(float* out) { fill<<<1, 32>>>(out); }
"""


def cuda_targets(path):
    return set(re.findall(rb"-arch (sm_\w+)", Path(path).read_bytes()))


@needs_nvcc
def test_a_cuda_source_is_built_for_the_drivers_gpu_and_stored(fake_h100, empty_caches):
    raycompile.enable()
    path, _, _ = CUDACodeCache.compile(FILL % 1, "o")
    assert cuda_targets(path) == {b"sm_90a"}
    assert_all_built_by_actors()

    raycompile.shutdown()
    empty_caches(on_the_cluster_too=False)
    CUDACodeCache.write.cache_clear()  # torch 2.11 remembers the old folder.
    CUDACodeCache.compile(FILL % 1, "o")
    assert (raycompile.stats().cache_hits, raycompile.stats().compiled_remote) == (1, 0)


@needs_nvcc
def test_a_cuda_error_is_inductors_own_and_a_timeout_is_not_saved_as_one(fake_h100, empty_caches):
    folder = empty_caches()
    raycompile.enable()
    with pytest.raises(CUDACompileError, match="undeclared"):
        CUDACodeCache.compile(FILL % "undeclared", "o")
    raycompile.configure(compile_timeout_s=0.01)
    with pytest.raises(raycompile.CompileTimeoutError, match="cuda_"):
        CUDACodeCache.compile(FILL % 2, "o")
    assert not list(folder.glob("*/*.error"))
    raycompile.configure(compile_timeout_s=None)
    assert cuda_targets(CUDACodeCache.compile(FILL % 2, "o")[0])


@needs_nvcc
@pytest.mark.any_torch
@pytest.mark.slow
def test_it_goes_to_a_node_that_has_the_memory(fake_h100, new_cluster, monkeypatch):
    monkeypatch.setattr("raycompile.client.fallback._HEAVY_S", 120)  # A busy host is slow to start actors.
    cluster = new_cluster(2, f"--memory={2**30}")
    node = cluster.add_node(2, memory=5 * 2**30)
    raycompile.configure(address=cluster.address, fallback=True, worker_wait_s=None)
    raycompile.enable()
    CUDACodeCache.compile(FILL % 3, "o")
    assert_all_built_by_actors()
    assert (len(node.processes("ray::CompileActor")), cluster.head.processes("ray::CompileActor")) == (1, [])


@pytest.mark.any_torch
@pytest.mark.timeout(900)  # nvcc takes minutes, and gives way to the other tests.
@pytest.mark.slow
def test_cutlass_candidates_are_built_by_actors_as_many_as_inductor_is_told_to_try(
    fake_h100, tmp_path, empty_caches, monkeypatch
):
    class Timed(BaseException):
        """Linking the winner would need a GPU's driver."""

    def time_here(choices, *args, **kwargs):
        if any("CUTLASS" in type(choice).__name__ for choice in choices):
            raise Timed
        return dict.fromkeys(choices, 1.0)

    # Later versions time CUTLASS candidates in stock's pool, which must then be allowed to start.
    monkeypatch.setattr("torch._inductor.autotune_process.TuningProcessPool", mock.Mock(side_effect=Timed))
    folder = empty_caches()
    options = {"max_autotune_gemm_backends": "CUTLASS,ATEN", "cutlass.cutlass_max_profiling_configs": 1}
    options = cutlass_options(tmp_path, monkeypatch) | options
    with (
        mock.patch.object(AlgorithmSelectorCache, "benchmark_in_current_process", side_effect=time_here),
        pytest.raises(Timed),
    ):
        fake_gpu.compile_only(torch.mm, (256, 256), (256, 256), dtype=torch.float16, options=options)
    assert [cuda_targets(path) for path in folder.glob("*/*.o")] == [{b"sm_90a"}]
    assert (raycompile.stats().compiled_remote, raycompile.stats().compiled_local) == (1, 0)


@pytest.mark.any_torch
@pytest.mark.slow
def test_cutlass_candidates_that_time_out_are_not_built_again(fake_h100, tmp_path, monkeypatch):
    timed = []
    for method in ("benchmark_in_current_process", "benchmark_in_sub_process"):
        stand_in = lambda choices, *args, **kwargs: timed.extend(choices) or dict.fromkeys(choices, 1.0)  # noqa: E731
        monkeypatch.setattr(AlgorithmSelectorCache, method, staticmethod(stand_in))
    options = {"max_autotune_gemm_backends": "CUTLASS,ATEN", "raycompile.compile_timeout_s": 1}
    options = cutlass_options(tmp_path, monkeypatch) | options
    fake_gpu.compile_only(torch.mm, (256, 256), (256, 256), dtype=torch.float16, options=options)
    assert ([choice.name for choice in timed], raycompile.stats().timeouts) == (["mm"], 2)


@pytest.mark.any_torch
def test_cutlass_is_not_taken_for_a_change_to_inductor(tmp_path, monkeypatch):
    features.install()
    with config.patch(cutlass_options(tmp_path, monkeypatch)):
        assert try_import_cutlass()
    importlib.import_module("torch._inductor.codegen.cutlass.lib_extensions.gemm_operation_extensions")
    assert registered.find() == []


@pytest.mark.slow
def test_a_hip_source_is_built_for_the_drivers_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-")
    )
    raycompile.enable()
    with config.patch(rocm_options(tmp_path)):
        path, _, _ = ROCmCodeCache.compile("#include <hip/hip_runtime.h>" + FILL % 1, "so")
    assert set(re.findall(rb"amdgcn-amd-amdhsa--(gfx\w+)", Path(path).read_bytes())) == {b"gfx90a"}
    assert_all_built_by_actors()


@pytest.mark.slow
def test_a_triton_kernel_is_built_for_gfx942(fake_h100, monkeypatch, empty_caches):
    folder = empty_caches()
    fake_gpu.turn_into_mi300(monkeypatch)
    fake_gpu.compile_only(kernels.pointwise, (4096,))
    binaries = [path.read_bytes() for path in folder.glob("triton/*/*.hsaco")]
    assert binaries
    assert {name for binary in binaries for name in re.findall(rb"amd-amdhsa-[\w-]*?(gfx\w+)", binary)} == {
        b"gfx942"
    }
    assert_all_built_by_actors(len(binaries))
