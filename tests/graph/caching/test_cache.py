"""Whole graphs from the store."""

import platform
import time
from multiprocessing.connection import Connection
from subprocess import check_call
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters as torch_counters
from torch._inductor import config, cpu_vec_isa
from torch._inductor.remote_cache import RemoteCacheBackend, RemoteFxGraphCache
from torch.testing import assert_close

import raycompile
from raycompile.client.client import Client
from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.frontend import features
from raycompile.settings import resolve
from tests.support import kernels
from tests.support.fake_gpu import compile_only, tune_only

pytestmark = pytest.mark.usefixtures("on_cluster")


def run(options=None):
    x = torch.randn(100)
    assert_close(
        torch.compile(kernels.pointwise, backend="raycompile", options=options)(x), kernels.pointwise(x)
    )
    return raycompile.stats()


def test_training_starts_from_the_store_with_nothing_built(new_machine):
    model, x = kernels.mlp(), torch.randn(32, 64)
    expected = kernels.gradients(torch.compile(model, backend="raycompile"), x)
    built = raycompile.stats().compiled_remote
    new_machine()
    assert_close(kernels.gradients(torch.compile(model, backend="raycompile"), x), expected, atol=0, rtol=0)
    stats = raycompile.stats()
    assert (stats.compiled_remote, stats.compiled_local, stats.cache_hits, stats.graph_cache_hits) == (
        0,
        0,
        built,
        3,
    )
    assert torch_counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_a_frame_that_the_store_has_seen_starts_no_worker_and_no_header(new_machine, monkeypatch):
    warmed = []
    warm = Client.warm
    monkeypatch.setattr(Client, "warm", lambda client, wish: warmed.append(wish) or warm(client, wish))

    def send_the_mark_late(connection, batch, send=Connection.send):
        time.sleep(0.2 if "value=b'seen'" in repr(batch) else 0)
        send(connection, batch)

    monkeypatch.setattr(Connection, "send", send_the_mark_late)
    run()
    assert warmed[0].header is not None
    new_machine()
    warmed.clear()
    assert (run().cache_hits, warmed) == (1, [])


@pytest.mark.slow
def test_a_tuned_graph_needs_no_build_and_no_timing(fake_h100, new_machine, built_here):
    tune_only({"coordinate_descent_tuning": True})
    new_machine()
    tune_only({"coordinate_descent_tuning": True})
    stats = raycompile.stats()
    assert stats.graph_cache_hits
    assert (stats.compiled_remote, stats.benchmarked_remote, stats.benchmarked_local, built_here) == (
        0,
        0,
        0,
        [],
    )


@pytest.mark.slow
def test_the_modules_that_triton_builds_in_this_process_are_stored(new_machine):
    from triton.runtime.build import compile_module_from_src

    source = """#include <Python.h>
    static struct PyModuleDef stub = {PyModuleDef_HEAD_INIT, "stub", "%s", -1};
    PyMODINIT_FUNC PyInit_stub(void) { return PyModule_Create(&stub); }"""

    def load(text):
        new_machine()
        with (
            context.entered(Compilation(resolve())),
            mock.patch("subprocess.check_call", wraps=check_call) as cc,
        ):
            assert compile_module_from_src(src=source % text, name="stub").__doc__ == text
        return cc.call_count

    assert not features.install().missing
    assert [load("one"), load("two"), load("one")] == [1, 1, 0]


@pytest.mark.slow
def test_two_gpus_share_every_kernel(fake_h100, new_machine):
    compile_only(kernels.two_kernels, (64, 512), (4096,), device="cuda:0")
    built = raycompile.stats().compiled_remote
    new_machine()
    compile_only(kernels.two_kernels, (64, 512), (4096,), device="cuda:1")
    assert (raycompile.stats().compiled_remote, raycompile.stats().cache_hits) == (0, built)
    assert built > 1


@pytest.mark.slow
def test_what_keeps_graphs_apart(new_machine, request):
    run()
    new_machine()
    assert run().graph_cache_hits
    for options in (
        {"raycompile.namespace": "other"},
        {"raycompile.store_mode": "off"},
        {"fx_graph_cache": False},
    ):
        new_machine()
        assert not run(options).graph_cache_hits, options
    new_machine()
    with torch.compiler.config.patch(force_disable_caches=True):
        assert (run().graph_cache_hits, raycompile.stats().cache_hits) == (0, 0)

    new_machine()
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(threads + 1)
    assert not run().graph_cache_hits


def test_a_graph_for_the_gpu_serves_a_node_with_other_cores(fake_h100, new_machine, request):
    compile_only(kernels.pointwise, (4096,))
    new_machine()
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(threads + 1)
    compile_only(kernels.pointwise, (4096,))
    assert (raycompile.stats().graph_cache_hits > 0, raycompile.stats().miss_reasons) == (True, {})


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 ISAs")
@pytest.mark.slow
def test_two_isas_use_one_store(new_machine, monkeypatch):
    isas = [str(isa).split()[0] for isa in cpu_vec_isa.valid_vec_isa_list()]
    hits = []
    for isa in [*sorted({"avx512", "avx2"} & set(isas), reverse=True), "default"][:2] * 2:
        new_machine()
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", isa)
        hits.append(bool(run().graph_cache_hits))
    assert hits == [False, False, True, True]


@pytest.mark.slow
def test_an_option_that_runs_collectives_bypasses_graph_entries(new_machine):
    for _ in range(2):
        new_machine()
        with torch._functorch.config.patch(_sync_decision_cross_ranks=True):
            stats = run()
    assert (stats.graph_cache_hits, stats.cache_hits, list(stats.fallback_reasons)) == (
        0,
        1,
        ["graph_runs_collectives"],
    )


@pytest.mark.slow
def test_a_users_own_remote_cache_keeps_working(new_machine, monkeypatch):
    held = {}

    class Backend(RemoteCacheBackend):
        def _get(self, key):
            return held.get(key)

        def _put(self, key, data):
            held[key] = data

    monkeypatch.setattr(RemoteFxGraphCache, "backend_override_cls", Backend)
    with config.patch(fx_graph_remote_cache=True), torch._functorch.config.patch(enable_autograd_cache=False):
        run()
        new_machine()
        assert (run().graph_cache_hits, len(held)) == (0, 1)
    assert torch_counters["inductor"]["fxgraph_cache_hit"] == 1
