"""Graph actors ask for timings. Ray, codegen and builds are real. The GPU and its timings are simulated."""

import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._inductor.fx_passes import pad_mm

import raycompile
from raycompile.graph import dispatch
from raycompile.graph.remote.sent_job import SentJob
from raycompile.tuning import answers, candidates, padding
from tests.support import fake_gpu, kernels
from tests.support.checks import assert_same_code
from tests.support.cluster import send

pytestmark = pytest.mark.usefixtures("fake_h100", "on_cluster", "every_graph_is_sent")

TUNING = fake_gpu.FEW_CANDIDATES | {"benchmark_epilogue_fusion": True}


def tune(options=None, **how):
    def model(a, b):
        return ((a @ b).relu() @ b).softmax(-1)

    fake_gpu.compile_only(
        model, (64, 64), (64, 64), dtype=torch.float16, options=TUNING | (options or {}), **how
    )


def test_the_code_and_the_decisions_are_those_of_this_process(timing_log, code_of, new_machine):
    ours = code_of(lambda: tune(fake_gpu.DESCEND))
    stats, timed = raycompile.stats(), timing_log.timings()
    assert (stats.graphs_remote, stats.benchmarked_local, stats.fallback_reasons) == (1, 0, {})
    assert {"aten", "triton_mm", "triton_"} < {it.kernel for it in timed}

    new_machine()
    assert code_of(lambda: tune(fake_gpu.DESCEND)) == ours
    assert (raycompile.stats().graphs_remote, raycompile.stats().compiled_remote) == (0, 0)

    new_machine()
    assert_same_code(
        ours, code_of(lambda: tune(fake_gpu.DESCEND | {"fx_graph_cache": False}), on_actors=False)
    )
    assert timing_log.timings() == timed


@pytest.mark.slow
def test_an_epilogue_with_an_assert_is_fused_as_in_this_process(timing_log, code_of, new_machine):
    def model(a, b):
        return (a @ b) + b.gather(0, a.long())

    def tune_with(options):
        fake_gpu.compile_only(model, (64, 64), (64, 64), dtype=torch.float16, options=TUNING | options)

    ours = code_of(lambda: tune_with({}))
    assert "device_assert" in ours[0]
    new_machine()
    assert_same_code(ours, code_of(lambda: tune_with({"fx_graph_cache": False}), on_actors=False))


@pytest.mark.slow
def test_an_actor_that_is_killed_as_it_waits_is_replaced_and_nothing_is_timed_twice(
    cluster, timing_log, code_of, monkeypatch
):
    answer, killed = SentJob._answer, []

    def kill_first(job):
        if job._awaited and not killed:
            killed.extend(cluster.processes("raycompile.workers.template"))
            send(killed, signal.SIGKILL)
        answer(job)

    monkeypatch.setattr(SentJob, "_answer", kill_first)
    code_of(tune)
    stats = raycompile.stats()
    assert (bool(killed), stats.retries >= 1, stats.graphs_remote, stats.fallback_reasons) == (
        True,
        True,
        1,
        {},
    )
    assert [it.kernel for it in timing_log.timings()].count("aten") == 1


@pytest.mark.slow
def test_a_job_whose_question_went_unread_is_sent_again(timing_log, code_of, monkeypatch, warnings_given):
    follow, ignored = SentJob.follow, []

    def look_away_at_first(job, starts_kernels):
        if job.job.build.stage == "forward" and not ignored:
            ignored.append(job.build.exception())
        follow(job, starts_kernels)

    raycompile.configure(compile_timeout_s=25)
    monkeypatch.setattr(SentJob, "follow", look_away_at_first)
    code_of(tune)
    assert isinstance(ignored[0], raycompile.CompileTimeoutError)
    assert (raycompile.stats().graphs_remote, raycompile.stats().fallback_reasons, warnings_given()) == (
        1,
        {},
        [],
    )


@pytest.mark.slow
def test_code_that_rests_on_an_untrusted_timing_is_not_stored(timing_log, code_of, new_machine):
    timing_log.set_fault("import raycompile.tuning.gpu_load as it; it.is_shared = lambda: True")
    code_of(tune)
    assert "graph_has_untrusted_timing" in raycompile.stats().fallback_reasons
    new_machine()
    code_of(tune)
    assert raycompile.stats().graph_cache_hits == 1  # Only the tracing, which needed no timing.


@pytest.mark.slow
def test_without_room_for_a_tuning_actor_this_process_times(timed_here, timing_log, code_of, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**20, 2**36))
    (module,) = code_of(
        lambda: fake_gpu.compile_only(torch.mm, (64, 64), (64, 64), dtype=torch.float16, options=TUNING)
    )
    assert "triton_tem" in module
    assert (len(timed_here), timing_log.timings()) == (4, [])
    assert raycompile.stats().fallback_reasons == {"no_room_on_gpu": 1}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_cases_that_need_cudas_answers():
    cases = Path(__file__).with_name("with_cuda_stub.py")
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.cuda_stub", "--tb=short", cases]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "skipped" in done.stdout) == (0, False), done.stdout[-6000:]


@pytest.mark.slow
def test_a_matmul_that_is_split_along_k_is_timed_here(timed_here, timing_log, code_of, monkeypatch):
    monkeypatch.setattr(
        answers.benchmarker, "benchmark", lambda *args, **kwargs: 0.5 if "device" in kwargs else 9
    )
    options = TUNING | fake_gpu.DESCEND  # Its kernels are being searched as the timing begins.
    code_of(
        lambda: fake_gpu.compile_only(torch.mm, (16, 8192), (8192, 16), dtype=torch.float16, options=options)
    )
    assert any(isinstance(it.request, answers.SubgraphRequest) for it, _ in timed_here)
    assert (raycompile.stats().graphs_remote, raycompile.stats().fallback_reasons) == (
        1,
        {"cannot_be_sent": 1},
    )


@pytest.mark.parametrize("padding_is_faster", [True, False])
@pytest.mark.slow
def test_whether_to_pad_is_timed_here_once(code_of, monkeypatch, padding_is_faster):
    times = iter([2.0, 1.0 if padding_is_faster else 3.0])
    monkeypatch.setattr(pad_mm, "get_do_bench", lambda *_: lambda _: next(times))
    on_cpu = mock.patch.object(torch, "randn", lambda size, dtype, device: torch.empty(size, dtype=dtype))
    monkeypatch.setattr(padding, "preserve_rng_state", lambda: on_cpu)  # A lasting patch would be in keys.
    (module,) = code_of(
        lambda: fake_gpu.compile_only(kernels.matmul_relu, (2048, 2048), (2048, 5001), dtype=torch.bfloat16)
    )
    assert ("5008" in module) == padding_is_faster
    stats = raycompile.stats()
    assert (stats.retries, stats.decisions_made, stats.fallback_reasons, next(times, None)) == (
        0,
        1,
        {},
        None,
    )


@pytest.mark.parametrize("has_bias", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_candidates_of_linear_layers_are_built_while_an_actor_traces(timing_log, monkeypatch, has_bias):
    def model(x, up, down, bias):
        bias = bias if has_bias else None
        x = torch.nn.functional.linear(x, up, bias).view(2, 64, 4, 32).sum(2)
        return torch.nn.functional.linear(x, down, bias).relu()

    hashes, start = {True: set(), False: set()}, candidates.start

    def note(compilation, name, request, is_early=False):
        candidate = start(compilation, name, request, is_early)
        hashes[is_early] |= {candidate.binary.hash} if candidate.binary else set()
        return candidate

    monkeypatch.setattr(candidates, "start", note)
    monkeypatch.setattr(dispatch.Dispatch, "_is_all_being_traced", lambda _: True)  # However quick that is.
    shapes = (2, 64, 64), (128, 64), (128, 32), (128,)
    fake_gpu.compile_only(model, *shapes, dtype=torch.float16, options=TUNING)
    assert raycompile.stats().graphs_remote == 1
    assert hashes[True] == hashes[False] != set()
