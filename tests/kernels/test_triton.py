"""The Triton path, with real codegen and real ptxas on a simulated GPU."""

import json
import signal
import subprocess
from concurrent.futures import Future
from pathlib import Path

import psutil
import pytest
import torch
import triton
from torch._dynamo.utils import counters as torch_counters
from torch._inductor.async_compile import AsyncCompile, CompiledTritonKernels
from torch._inductor.codecache import LambdaFuture
from torch._inductor.scheduler import Scheduler

import raycompile
from raycompile.client.client import Client
from raycompile.jobs.protocol import Priority
from raycompile.jobs.questions import Fetch
from raycompile.kernels import halved_blocks
from tests.support.checks import assert_all_built_by_actors
from tests.support.cluster import eventually, named, send
from tests.support.fake_gpu import compile_only, tune_only
from tests.support.kernels import pointwise, two_kernels

pytestmark = pytest.mark.usefixtures("fake_h100", "on_cluster")


def test_kernels_are_built_by_actors(built_here):
    compile_only(two_kernels, (64, 512), (4096,))
    assert_all_built_by_actors(2)
    assert built_here == []
    assert all(name.startswith("triton_") for name, _ in raycompile.stats().slowest)


def test_kernels_go_out_during_codegen_and_stocks_pool_stays_down(monkeypatch):
    held = []
    codegen = Scheduler.codegen

    def look_after_codegen(scheduler):
        codegen(scheduler)
        held.extend(CompiledTritonKernels._cache.values())

    def no_pool(*args, **kwargs):
        raise AssertionError("stock's pool was started")

    AsyncCompile.process_pool.cache_clear()
    monkeypatch.setattr("torch._inductor.async_compile.SubprocPool", no_pool)
    monkeypatch.setattr(Scheduler, "codegen", look_after_codegen)
    compile_only(two_kernels, (64, 512), (4096,))
    assert [type(future) for future in held] == [LambdaFuture, LambdaFuture]
    assert_all_built_by_actors(2)


def test_binaries_are_stocks(empty_caches):
    def binaries(backend):
        folder = empty_caches()
        with torch._inductor.config.patch(compile_threads=1 if backend == "inductor" else 2):
            compile_only(two_kernels, (64, 512), (4096,), backend=backend)
        return {file.parent.name: file.read_bytes() for file in folder.glob("triton/*/*.cubin")}

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_DISABLE_LINE_INFO", "1")
        ours = binaries("raycompile")
        assert_all_built_by_actors(2)
        assert ours == binaries("inductor")


def test_the_same_kernel_is_built_once_whatever_its_gpu(built_here):
    compile_only(pointwise, (4096,), device="cuda:0")
    built = raycompile.stats().compiled_remote
    compile_only(pointwise, (4096,), device="cuda:1")
    assert raycompile.stats().compiled_remote == built > 0
    assert built_here == []


def test_dynamic_shapes(built_here):
    compile_only(two_kernels, (64, 512), (4096,), dynamic=True)
    assert_all_built_by_actors(2)
    assert built_here == []


def test_a_users_kernel_is_built_in_each_of_its_configs(built_here):
    from tests.support.user_kernels import double_and_add

    compile_only(double_and_add, (3000,), (3000,))
    assert_all_built_by_actors(2)
    assert built_here == []


def test_a_setting_changed_mid_run_reaches_warm_workers_and_does_not_stay(empty_caches, monkeypatch):
    def has_line_info():
        folder = empty_caches()
        compile_only(pointwise, (4096,))
        assert_all_built_by_actors()
        return {"\t.loc\t" in file.read_text() for file in folder.glob("triton/*/*.ptx")}

    for is_disabled in (0, 1, 0):
        monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", str(is_disabled))
        assert has_line_info() == {not is_disabled}


def test_the_graph_cache_bundles_the_binaries(empty_caches, built_here):
    torch.compiler._cache.CacheArtifactManager.clear()
    compile_only(two_kernels, (64, 512), (4096,))
    assert_all_built_by_actors(2)
    artifacts, _ = torch.compiler.save_cache_artifacts()

    folder = empty_caches(on_the_cluster_too=False)
    torch_counters.clear()
    torch.compiler.load_cache_artifacts(artifacts)
    compile_only(two_kernels, (64, 512), (4096,))
    assert torch_counters["inductor"]["fxgraph_cache_hit"] == 1
    assert (raycompile.stats().compiled_remote, built_here) == (0, [])
    assert list(folder.glob("triton/*/*.cubin"))


def test_gemm_candidates_are_built_by_actors(built_here, empty_caches):
    folder = empty_caches()
    tune_only({})
    assert_all_built_by_actors(4)
    assert built_here == []
    built = [json.loads(file.read_text())["name"] for file in folder.glob("triton/*/triton_*.json")]
    assert built.count("triton_mm") == 3
    assert any("fused" in name for name in built)


def test_a_compile_error_shows_tritons_message_and_is_not_passed_around():
    from tests.support.user_kernels import wrong

    with pytest.raises(Exception, match="arange's range must be a power of 2") as raised:
        compile_only(wrong, (100,))
    assert "wrong_kernel" in str(raised.value)
    assert "On node" in str(raised.value)
    assert raycompile.stats().retries == 0


@pytest.mark.slow
def test_a_small_graph_uses_the_store_only_once_that_is_up(new_cluster, empty_caches, monkeypatch):
    raycompile.shutdown()
    cluster = new_cluster(1)
    raycompile.configure(address=cluster.address, fallback=True, worker_wait_s=None)
    waits, call, codegen = [], Client.call, Scheduler.codegen

    def note_waits(client, question):
        answer = call(client, question)
        if isinstance(question, Fetch):
            answer.result = lambda timeout=0: waits.append(timeout) or Future.result(answer, timeout)
        return answer

    def once_builders_stand_by(scheduler):
        eventually(lambda: len(named(psutil.Process().children(), "raycompile.workers.main")) == 2)
        codegen(scheduler)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "call", note_waits)
        patch.setattr(Scheduler, "codegen", once_builders_stand_by)
        send(frozen := cluster.head.processes("raylet/raylet"), signal.SIGSTOP)
        try:
            compile_only(pointwise, (4096,))
        finally:
            send(frozen, signal.SIGCONT)
    assert (max(waits) < 1, raycompile.stats().compiled_local) == (True, 2)

    def is_found():
        empty_caches(on_the_cluster_too=False)
        compile_only(pointwise, (4096,))
        return raycompile.stats().graph_cache_hits

    eventually(is_found, 120)


def test_one_compile_thread_builds_here(monkeypatch, built_here):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    compile_only(pointwise, (4096,))
    stats = raycompile.stats()
    assert built_here
    assert (stats.compiled_remote, stats.fallback_reasons) == (0, {"compile_threads_is_1": len(built_here)})


def test_a_reductions_further_config_starts_before_inductor_asks_for_it(monkeypatch, empty_caches):
    folder, asked, submit = empty_caches(), [], Client.submit

    def note(client, request):
        asked.append((request.job.name, request.priority, request.destination.folder))
        return submit(client, request)

    monkeypatch.setattr(Client, "submit", note)
    compile_only(lambda x, y: (x * y.exp()).softmax(-1) * (x.sin() * y).sum(-1, True), *[(4096, 8192)] * 2)
    first_asks = {entry: priority for _, priority, entry in reversed(asked)}
    assert len({name for name, _, _ in asked}) == 1 < len(first_asks)
    assert set(first_asks.values()) == {Priority.NEEDED}
    assert_all_built_by_actors(len(first_asks))

    cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    for binary in folder.glob("triton/*/*.cubin"):
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", binary], text=True)
        assert f"REG:{halved_blocks.registers_of(binary.parent)} " in usage
