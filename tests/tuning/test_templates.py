"""Tuning on real actors, with real codegen and builds. The GPU and its timings are simulated."""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psutil
import pytest
import torch
from torch._inductor import config
from torch._inductor.codegen.subgraph import SubgraphChoiceCaller
from torch._inductor.select_algorithm import AlgorithmSelectorCache, TritonTemplateKernel
from torch._inductor.utils import run_and_get_code
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import raycompile
from raycompile.cluster.coordinator.tuning_fleet import MARK
from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.frontend.warmup.moments import Warmup
from raycompile.settings import resolve
from raycompile.store.store import Store
from raycompile.tuning import early_gemms, gpu_lease, templates
from raycompile.tuning.decision import Decisions
from tests.support import fake_gpu, kernels
from tests.support.checks import assert_all_built_by_actors, comparable
from tests.support.cluster import eventually
from tests.support.fake_gpu import DESCEND, compile_only, tune_only
from tests.support.fake_timing import TimingLog

pytestmark = pytest.mark.usefixtures("fake_h100", "on_cluster")


@pytest.mark.parametrize("options", [{}, {"autotune_in_subproc": True, "autotune_multi_device": True}])
def test_all_candidates_are_timed_on_the_askers_gpu_which_is_then_given_back(
    timing_log, monkeypatch, request, options
):
    monkeypatch.setattr("torch._inductor.autotune_process.TuningProcessPool", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-first,MIG-second")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert tune_only(options, device="cuda:1") == []
    timings = timing_log.timings()
    assert sorted(timing.kernel for timing in timings) == ["aten", *["triton_mm"] * 3]
    assert {(timing.gpu, timing.precision) for timing in timings} == {("MIG-second", "tf32")}
    assert not any(psutil.pid_exists(timing.pid) for timing in timings)
    stats = raycompile.stats()
    assert (stats.benchmarked_remote, stats.benchmarked_local, stats.decisions_made) == (4, 0, 1)
    assert_all_built_by_actors(4)


@pytest.mark.parametrize(
    ("function", "shapes", "template"),
    [
        (lambda a, b: a @ b, [(4, 64, 64), (4, 64, 64)], "triton_bmm"),
        (lambda x, w: torch.conv2d(x, w, padding=1), [(2, 16, 16, 16), (16, 16, 3, 3)], "triton_convolution"),
    ],
    ids=["bmm", "convolution"],
)
def test_other_templates_are_timed_by_the_actor_too(timing_log, function, shapes, template):
    compile_only(function, *shapes, dtype=torch.float16, options=fake_gpu.FEW_CANDIDATES)
    aten, *templates = sorted(timing.kernel for timing in timing_log.timings())
    assert aten == "aten"
    assert templates
    assert all(name.startswith(template) for name in templates)
    assert raycompile.stats().benchmarked_local == 0
    assert_all_built_by_actors(len(templates))


def test_a_decision_is_made_once_whatever_the_gpus_index(timing_log, empty_caches):
    tune_only({})
    empty_caches(on_the_cluster_too=False)
    tune_only({}, device="cuda:1")
    assert (len(timing_log.timings()), raycompile.stats().decisions_joined) == (4, 1)

    empty_caches(on_the_cluster_too=False)
    tune_only({"autotune_local_cache": False, "fx_graph_cache": False})
    assert (len(timing_log.timings()), raycompile.stats().decisions_joined) == (8, 0)


SLOW_TO_LAUNCH = """
import time
from tests.support import fake_timing
fake_timing.ATEN_MS = 0.1
torch._inductor.select_algorithm.extern_kernels.mm = lambda *_, **__: time.sleep(0.002)
"""


@pytest.mark.parametrize("is_sent", [False, True])
def test_atens_launch_counts_only_without_cuda_graphs(timing_log, empty_caches, loaded, request, is_sent):
    def winner(**options):
        loaded.clear()
        empty_caches(on_the_cluster_too=False)
        options |= fake_gpu.FEW_CANDIDATES | {"benchmark_epilogue_fusion": True}
        compile_only(lambda a, b: a @ b, (64, 64), (64, 64), dtype=torch.float16, options=options)
        assert raycompile.stats().graphs_remote == is_sent
        return "Triton" if any("_tem_" in it.fn.__name__ for it in loaded) else "ATen"

    if is_sent:
        request.getfixturevalue("every_graph_is_sent")
    timing_log.set_fault(SLOW_TO_LAUNCH)
    assert (winner(), winner(**{"triton.cudagraphs": True})) == ("Triton", "ATen")


def assert_fused_on_the_actors_timing(timing_log, loaded):
    assert [kernel.fn.__name__.split("_")[1] for kernel in loaded] == ["tem"]
    assert any(
        timing.kernel == "triton_" and "XBLOCK" not in timing.config for timing in timing_log.timings()
    )
    assert raycompile.stats().benchmarked_local == 0
    assert_all_built_by_actors(5)


def test_a_prologue_fusion_is_timed_by_the_actor(timing_log, loaded):
    options = {**fake_gpu.FEW_CANDIDATES, "benchmark_epilogue_fusion": True}
    compile_only(lambda a, b: (a + 1) @ b, (64, 64), (64, 64), options=options)
    assert_fused_on_the_actors_timing(timing_log, loaded)


def test_fusions_are_timed_by_the_actor(timing_log, loaded):
    assert tune_only({"benchmark_epilogue_fusion": True, **DESCEND}) == []
    assert_fused_on_the_actors_timing(timing_log, loaded)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("os.abort()", "crashed on node"), ("__import__('time').sleep(600)", "took longer than 5 s")],
)
@pytest.mark.any_torch
@pytest.mark.slow
def test_a_bad_candidate_costs_only_itself(timing_log, warnings_given, loaded, fault, words):
    timing_log.set_fault(f"if config.get('num_warps') == 2: {fault}")
    assert tune_only({"max_autotune_subproc_result_timeout_seconds": 5.0}) == []
    assert warnings_given()
    assert all("skipping a tuning candidate" in warning and words in warning for warning in warnings_given())
    assert loaded[0].launchers[0].config.num_warps != 2
    assert raycompile.stats().benchmarked_remote == 4


@pytest.mark.parametrize("victim", ["os.getpid()", "__import__('psutil').Process().parent().ppid()"])
@pytest.mark.any_torch
@pytest.mark.slow
def test_a_killed_tuning_actor_costs_no_candidate(timing_log, warnings_given, tmp_path, victim):
    once = tmp_path / "once"
    timing_log.set_fault(
        f"if not os.path.exists('{once}'): os.mkdir('{once}'); os.kill({victim}, 9); os.read(os.pipe()[0], 1)"
    )
    assert tune_only({}) == []
    assert (len(timing_log.timings()), raycompile.stats().benchmarked_remote, warnings_given()) == (5, 4, [])


def test_with_no_room_for_a_second_context_it_is_timed_here(timing_log, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda index: (2**28, 2**36))
    assert len(tune_only({})) == 3
    stats = raycompile.stats()
    assert (stats.benchmarked_local, stats.fallback_reasons, timing_log.timings()) == (
        4,
        {"no_room_on_gpu": 1},
        [],
    )


def test_running_out_of_memory_is_no_verdict_on_a_candidate(timing_log):
    timing_log.set_fault("if config.get('num_warps') == 2: raise torch.OutOfMemoryError('full')")
    assert len(tune_only({})) == 3
    assert raycompile.stats().fallback_reasons == {"tuning_actor_failed": 1}


def test_a_gpu_on_which_everything_crashes_is_no_verdict_either(timing_log):
    timing_log.set_fault("os.abort()")
    assert len(tune_only({})) == 3
    assert raycompile.stats().fallback_reasons == {"tuning_actor_failed": 1}


def test_a_subgraph_candidate_is_compiled_and_timed_here_while_the_gpu_is_held(timing_log):
    """A GEMM with a long inner dimension may be split, which Inductor compiles in the middle of timing."""
    subgraphs = []

    def time_them(choices, *args, **kwargs):
        for choice in choices:
            if isinstance(choice, SubgraphChoiceCaller):
                subgraphs.append(choice)
                choice._compile_for_benchmarking()
        return dict.fromkeys(choices, 1.0)

    options = {**fake_gpu.FEW_CANDIDATES, **DESCEND, "triton.num_decompose_k_splits": 1}
    with mock.patch.object(AlgorithmSelectorCache, "benchmark_in_current_process", side_effect=time_them):
        compile_only(
            lambda a, b, c: a @ b @ c, (32, 4096), (4096, 32), (32, 32), dtype=torch.float16, options=options
        )
    assert subgraphs
    assert raycompile.stats().fallback_reasons == {"cannot_be_sent": 1}
    assert raycompile.stats().benchmarked_remote


@pytest.mark.any_torch
def test_a_fusion_whose_search_crashed_is_not_stored(timing_log, empty_caches):
    raycompile.configure(store=(store := empty_caches() / "store"))
    timing_log.set_fault("if 'XBLOCK' in config: os.abort()")
    tune_only({"benchmark_epilogue_fusion": True, **DESCEND})
    raycompile.shutdown()
    stored = [Store(str(store)).get(name) for name, _ in Store(str(store)).entries(["tuning"])]
    assert stored
    assert b"Infinity" not in stored


def test_a_later_layer_reuses_the_candidates_and_gets_stocks_code(timing_log, empty_caches):
    def layers(x, first, second, third, bias):
        for weight in (first, second, third):
            x = torch.addmm(bias, x, weight).sin()
        return x

    def compile_it(reuse):
        empty_caches(on_the_cluster_too=False)
        options = {**fake_gpu.FEW_CANDIDATES, "enable_caching_generated_triton_templates": reuse}
        shapes = [(64, 64)] * 4 + [(64,)]
        with mock.patch.object(TritonTemplateKernel, "render", autospec=True, side_effect=render) as spy:
            _, (code,) = run_and_get_code(compile_only, layers, *shapes, dtype=torch.float16, options=options)
        return comparable(code), spy.call_count

    render = TritonTemplateKernel.render
    (reused, renders), (plain, plain_renders) = compile_it(True), compile_it(False)
    assert "triton_tem_fused" in plain
    assert reused == plain
    assert renders < plain_renders


def test_the_first_gemms_are_built_during_the_graphs_passes(timing_log, monkeypatch):
    def layers(x, weight, bias, unaligned):
        return torch.addmm(bias, x, weight.t()) @ unaligned

    def start(compilation, name, choices, ahead, start=templates._start):
        choice_set = start(compilation, name, choices, ahead)
        hashes = {it.binary.hash for it in choice_set.candidates.values() if it.binary}
        started.append((ahead, hashes))
        return choice_set

    monkeypatch.setattr(templates, "_start", start)
    started, options = [], fake_gpu.FEW_CANDIDATES | {"shape_padding": False}
    compile_only(layers, (64, 64), (64, 64), (64,), (64, 65), dtype=torch.float16, options=options)
    assert [ahead for ahead, _ in started] == [templates.Ahead.BUILDS, None, None]
    assert started[0][1] == started[1][1] != set()
    assert (raycompile.stats().decisions_made, raycompile.stats().decisions_joined) == (2, 0)


def test_the_backwards_gemms_are_tuned_while_the_forward_waits(timing_log, monkeypatch):
    """Autograd needs a real device, so the backward graph is given by hand, as the partitioner would."""
    with FakeTensorMode():
        inputs = [torch.empty(shape, device="cuda:0", dtype=torch.float16) for shape in ((64, 128), (64, 64))]
        backward = make_fx(lambda a, b: a.t() @ b)(*inputs)
    wait = Warmup.with_inductor_imported

    def partition_and_warm(warmup, *args):
        with context.entered(warmup.compilation), config.patch(max_autotune_gemm=True):
            early_gemms._partition(lambda: (None, backward))
        wait(warmup, *args)

    def finish_and_close(compilation, close=Compilation._close):
        compilation.state(Decisions).finish()
        close(compilation)

    with monkeypatch.context() as patch:
        patch.setattr(Warmup, "with_inductor_imported", partition_and_warm)
        patch.setattr(Compilation, "_close", finish_and_close)
        tune_only({})
    assert raycompile.stats().decisions_made == 2
    compile_only(
        lambda a, b: a.view(64, 128).t() @ b,
        (2, 32, 128),
        (64, 64),
        dtype=torch.float16,
        options=fake_gpu.FEW_CANDIDATES,
    )
    assert (raycompile.stats().decisions_joined, len(timing_log.timings())) == (1, 8)


@pytest.mark.any_torch
@pytest.mark.slow
def test_marked_gpus_of_the_askers_model_share_the_decisions(new_cluster):
    """The GPUs are Ray's logical resources."""
    cluster = new_cluster(2, "--num-gpus=1")
    marked = cluster.add_node(0, num_gpus=2, resources={MARK: 2})
    cluster.add_node(0, num_gpus=1, resources={MARK: 1}, env={"TEST_GPU_MODEL": "NVIDIA A10"})
    (timing_log := TimingLog(cluster.folder)).reset()
    raycompile.configure(address=cluster.address)

    def both_are_starting():
        Compilation(resolve()).builds.client.call(gpu_lease.advance_notice())
        return len(marked.processes("raycompile.workers.main")) == 2

    eventually(lambda: both_are_starting() or time.sleep(1), 120)
    compile_only(kernels.two_kernels, (64, 512), (4096,), options=DESCEND)
    places = {(timing.kernel, timing.node, timing.gpu) for timing in timing_log.timings()}
    assert sorted(place[1:] for place in places) == [(marked.name, "0"), (marked.name, "1")]


@pytest.mark.any_torch
@pytest.mark.slow
def test_the_loss_of_a_marked_node_costs_no_candidate(new_cluster):
    cluster = new_cluster(2)
    marked = cluster.add_node(0, num_gpus=1, resources={MARK: 1})
    (timing_log := TimingLog(cluster.folder)).reset()
    timing_log.set_fault("import time; time.sleep(600)")
    raycompile.configure(address=cluster.address)
    with ThreadPoolExecutor() as threads:
        killing = threads.submit(lambda: (eventually(timing_log.timings, 200), marked.kill()))
        timed_here = tune_only({})
        killing.result()
    assert {timing.node for timing in timing_log.timings()} == {marked.name}
    assert (len(timed_here), raycompile.stats().fallback_reasons) == (3, {"tuning_actor_failed": 1})


@pytest.mark.any_torch
@pytest.mark.slow
def test_a_rank_that_is_parked_in_a_collective_is_not_waited_for(cluster, timing_log, tmp_path):
    """Rank 0 claims the decision, and then stops in a barrier that rank 1 reaches only after compiling."""
    script = f"""
import os, sys, pytest, torch, raycompile
from torch import distributed
from raycompile.tuning import candidates
from tests.support import fake_gpu
rank = int(sys.argv[1])
os.environ["TORCHINDUCTOR_CACHE_DIR"] += str(rank)
distributed.init_process_group("gloo", init_method="file://{tmp_path}/ranks", rank=rank, world_size=2)
fake_gpu.install(pytest.MonkeyPatch())
raycompile.configure(address={cluster.address!r}, fallback=False)
if rank == 0:
    time_all = candidates._time_all
    barrier = distributed.barrier
    candidates._time_all = lambda *args: (barrier(), barrier(), time_all(*args))[2]
    fake_gpu.tune_only({{}})
else:
    distributed.barrier()
    fake_gpu.tune_only({{}}, device="cuda:1")
    assert raycompile.stats().benchmarked_remote == 4
    distributed.barrier()
"""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, "-c", script, rank], env=env) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert timing_log.timings()[0].gpu == "GPU-1"
