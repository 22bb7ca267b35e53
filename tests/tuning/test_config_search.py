"""The search for pointwise and reduction kernels' configs. The GPU and its timings are simulated."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

import raycompile
from raycompile.compilation.compilation import Compilation
from raycompile.jobs.protocol import Priority
from raycompile.settings import resolve
from raycompile.torch_api.autotuner import config_from_json
from raycompile.tuning.config_search import Lookahead, neighbours
from raycompile.tuning.decision import Result
from raycompile.tuning.tuning_keys import kernel_identity
from tests.support import kernels
from tests.support.fake_gpu import DESCEND, compile_only
from tests.support.fake_timing import BEST

pytestmark = pytest.mark.usefixtures("fake_h100", "on_cluster")


def fields(config):
    return {"XBLOCK": config.kwargs["XBLOCK"], "num_warps": config.num_warps}


def winner(kernel):
    (launcher,) = kernel.launchers
    return fields(launcher.config)


def test_kernels_are_searched_ahead_and_loaded_with_their_winner(timing_log, loaded, built_here):
    compile_only(kernels.two_kernels, (64, 512), (4096,), options=DESCEND)
    assert list(map(winner, loaded)) == [BEST, BEST]
    timed = len(timing_log.timings())
    for kernel in loaded:
        kernel.run(stream=0)
    stats = raycompile.stats()
    assert (stats.benchmarked_remote, stats.benchmarked_local, built_here) == (timed, 0, [])


def test_builds_ahead_are_dropped_when_the_search_turns_away(loaded):
    compile_only(kernels.pointwise, (4096,))
    kernel, compilation = loaded[0], Compilation(resolve({"max_workers": 1}))
    ahead = Lookahead(compilation, kernel, lambda: Priority.SPECULATIVE)

    def move_to(block, warps):
        config = config_from_json(f'[{{"XBLOCK": {block}}}, {warps}, 1]', kernel.launchers[0].config)
        ahead.move_to(config)
        return [ahead.binary(it, Priority.SPECULATIVE).build for it in neighbours(kernel, config)]

    left, wanted = move_to(2048, 16), move_to(16, 1)
    for build in wanted:
        build.result(120)
    assert any(build.cancelled() for build in left)


def test_the_search_has_the_halved_reduction_block_that_stock_adds(timing_log):
    compile_only(lambda x: x.sum(-1), (8192, 4096), options={"max_autotune_pointwise": True})
    tried = {(timing.config["XBLOCK"], timing.config["R0_BLOCK"]) for timing in timing_log.timings()}
    assert any((x, r // 2) in tried for x, r in tried if x == 1)


def test_a_kernel_whose_addresses_depend_on_data_is_searched_at_its_first_launch(
    timing_log, loaded, empty_caches
):
    def search():
        compile_only(lambda x: x.gather(0, x.long()), (4096,), options=DESCEND)
        loaded[-1].run(stream=0)
        assert winner(loaded[-1]) == BEST
        return raycompile.stats()

    first = search()
    assert first.compiled_local == 0
    assert first.benchmarked_local > 4
    empty_caches(on_the_cluster_too=False)
    second = search()
    assert (second.benchmarked_local, second.benchmarked_remote, second.decisions_joined) == (0, 0, 2)


def test_a_rank_that_timed_a_kernel_keeps_its_winner_if_another_published_first(loaded, monkeypatch):
    """Later versions unload the losers as they time them, so the other rank's winner could not be run."""
    ours = []

    def lose_the_race(compilation, key, index, measure):
        ours.extend(measure())
        return Result([1 / ms for ms in ours], is_trusted=True)

    monkeypatch.setattr("raycompile.tuning.at_first_launch.decide_here", lose_the_race)
    compile_only(kernels.pointwise, (4096,))
    configs = [fields(launcher.config) for launcher in loaded[0].launchers]
    loaded[0].run(stream=0)
    assert min(ours) < max(ours)
    assert winner(loaded[0]) == configs[ours.index(min(ours))]


@pytest.mark.parametrize("function", [kernels.pointwise, lambda x: x.gather(0, x.long())])
def test_a_stored_graph_has_the_winners_of_kernels_that_it_loads_from_source(loaded, empty_caches, function):
    def first_call():
        compile_only(function, (4096,), options=DESCEND | {"use_static_cuda_launcher": False})
        loaded[-1].run(stream=0)
        assert winner(loaded[-1]) == BEST
        return raycompile.stats()

    assert first_call().benchmarked_remote
    empty_caches(on_the_cluster_too=False)
    warm = first_call()
    assert warm.graph_cache_hits
    assert (warm.benchmarked_local, warm.benchmarked_remote, warm.compiled_remote) == (0, 0, 0)


@pytest.mark.any_torch
def test_a_config_that_crashed_ahead_is_not_tried_at_the_first_launch(timing_log, loaded):
    timing_log.set_fault(f"if config == {BEST}: os.abort()")
    compile_only(lambda x: x.gather(0, x.long()), (4096,), options=DESCEND)
    assert BEST in [timing.config for timing in timing_log.timings()]
    with mock.patch.object(
        CachingAutotuner, "bench", autospec=True, side_effect=CachingAutotuner.bench
    ) as spy:
        loaded[-1].run(stream=0)
    tried = [fields(call.args[1].config) for call in spy.call_args_list]
    assert len(tried) > 2
    assert BEST not in tried


def test_a_kernel_that_was_searched_at_its_first_launch_is_not_searched_at_the_second(loaded):
    """The second launch is the one that CUDA graphs capture."""
    compile_only(lambda x: x.scatter(0, x.long(), x.sin()), (4096,), options=DESCEND)
    for kernel in loaded:
        kernel.run(stream=0)
    after_first = raycompile.stats()
    assert after_first.benchmarked_local
    for kernel in loaded:
        kernel.run(stream=0)
    assert raycompile.stats() == after_first


def test_a_first_launch_inside_a_capture_times_builds_and_saves_nothing(loaded, empty_caches, monkeypatch):
    folder = empty_caches()
    compile_only(lambda x: x.scatter(0, x.long(), x.sin()), (4096,), options=DESCEND)
    (kernel,) = (it for it in loaded if it.inductor_meta["coordinate_descent_tuning"])
    files, launchers = set(folder.rglob("*")), list(kernel.launchers)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        patch.setattr(torch.cuda, "synchronize", None)
        kernel.run(stream=0)
    kernel.run(stream=0)
    assert kernel.launchers == launchers[:1]
    assert set(folder.rglob("*")) == files
    stats = raycompile.stats()
    assert (stats.benchmarked_local, list(stats.fallback_reasons)) == (0, ["cuda_graph_capture"])


def test_a_kernels_identity_covers_the_functions_that_it_calls():
    source = """
import triton
import triton.language as tl

@triton.jit
def combine(a, b):
    return a %s b

@triton.jit
def %s(out):
    tl.store(out, %s(tl.load(out), 2))
"""

    def identity_of(operator, name, called):
        function = getattr(PyCodeCache.load(source % (operator, name, called)), name)
        return kernel_identity(
            SimpleNamespace(fn=function, triton_meta={}, inductor_meta={}, size_hints=None), []
        )

    assert identity_of("+", "kernel", "combine") != identity_of("*", "kernel", "combine")
    assert identity_of("+", "kernel", "tl.maximum") == identity_of("*", "renamed", "tl.maximum")


def test_without_threads_for_decisions_kernels_are_searched_at_their_first_launch(loaded, monkeypatch):
    def start(thread, start=threading.Thread.start):
        if thread.name == "raycompile-decision":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    compile_only(kernels.pointwise, (4096,), options=DESCEND)
    loaded[0].run(stream=0)
    assert (winner(loaded[0]), raycompile.stats().fallback_reasons) == (BEST, {"no_tuning_actor": 1})
