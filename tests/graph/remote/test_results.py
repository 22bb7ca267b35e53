"""What a graph actor makes is what this process would have. test_same_code.py compares real models' code."""

import json
import os
import subprocess
import sys
from types import FunctionType

import pytest
import torch
from torch._inductor import lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch.testing import assert_close

import raycompile
from raycompile.client.client import Client
from raycompile.frontend import features
from raycompile.graph.caching import keys, registered
from tests.support import fake_gpu, kernels
from tests.support.checks import assert_all_built_by_actors, comparable
from tests.support.cluster import eventually
from tests.support.pieces import assert_matches_eager

pytestmark = pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")


def ours(function, **how):
    return torch.compile(function, backend="raycompile", **how)


def users(function):
    return FunctionType(function.__code__, {**globals(), "__name__": "user"}, closure=function.__closure__)


def assert_compiled_here(reason):
    stats = raycompile.stats()
    assert (stats.graphs_remote, stats.fallback_reasons) == (0, {reason: 1}), stats


def test_this_process_lowers_nothing_cold_or_from_the_store(new_machine, monkeypatch, tmp_path, command):
    monkeypatch.setattr(GraphLowering, "run", None)
    raycompile.configure(record=tmp_path)
    steps = [[torch.randn(4, 64)] for _ in range(3)]
    assert_matches_eager(kernels.mlp(), ours, *steps, atol=1e-4, rtol=1e-4)
    assert (raycompile.stats().graphs_remote, raycompile.stats().graphs_ahead) == (1, 1)
    assert_all_built_by_actors()
    lanes = json.loads(command("report", tmp_path, "--json").stdout)["lanes"]
    spans = [span["name"] for name, spans in lanes.items() if "graph-" in name for span in spans]
    assert [it.startswith("graph 0/0 of") for it in spans] == [True] * 3

    new_machine()
    raycompile.enable()
    assert_matches_eager(kernels.mlp(), torch.compile, *steps, atol=1e-4, rtol=1e-4)
    stats = raycompile.stats()
    assert (stats.graph_cache_hits, stats.graphs_remote, stats.compiled_remote) == (3, 0, 0)


@pytest.mark.slow
def test_no_job_holds_weights(sent_graph_jobs):
    model, x = torch.nn.Linear(2048, 2048), torch.randn(2, 2048)
    assert_close(ours(model)(x), model(x))
    assert max(job.size for job in sent_graph_jobs) < model.weight.nbytes / 100
    assert raycompile.stats().graphs_remote == 1


@pytest.mark.slow
def test_guards_that_the_actor_adds_reach_dynamo():
    def tail(x):
        return x[:6].cumsum(0).flip(0).reshape(-1, 2).sum(0) + x.view(-1, 2).softmax(0).sum()

    compiled = ours(tail, dynamic=True)
    for rows in (8, 12, 4, 6, 5000):
        assert_close(compiled(x := torch.randn(rows, 2)), tail(x), atol=1e-3, rtol=1e-3)
    assert raycompile.stats().graphs_remote >= 2
    assert_all_built_by_actors()


@pytest.mark.slow
@pytest.mark.parametrize(
    "state",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        torch.inference_mode,
        lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        lambda: torch._inductor.config.patch({"cpp.simdlen": 1}),
        lambda: torch.backends.mkldnn.flags(enabled=False),
    ],
    ids=["autocast", "inference_mode", "attention", "option", "mkldnn"],
)
def test_this_process_state_applies(empty_caches, monkeypatch, state):
    def block(x, kernel):
        x = torch.nn.functional.scaled_dot_product_attention(x, x, x)
        return torch.nn.functional.conv2d(x, kernel).sin()

    def code(backend):
        empty_caches()
        monkeypatch.setattr(GraphLowering, "save_output_code", (modules := []).append)
        with state():
            torch.compile(block, backend=backend)(torch.randn(2, 16, 8, 8), torch.randn(32, 16, 3, 3))
        return list(map(comparable, modules))

    assert code("inductor") == code("raycompile") != []
    assert raycompile.stats().graphs_remote == 1


@pytest.mark.slow
def test_a_graph_that_overwrites_saved_tensors_can_be_retained():
    x = torch.randn(8, 8, requires_grad=True)
    expected = torch.autograd.grad(kernels.saves_a_product(x).sum(), x)
    loss = ours(kernels.saves_a_product)(x).sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, x, retain_graph=True), expected, atol=1e-4, rtol=1e-4)
    assert raycompile.stats().graphs_ahead == 1


@pytest.mark.slow
def test_writes_to_inputs_and_views_of_them():
    def update(cache, x):
        cache[1:3] += x
        return cache[1:], cache.t().sum(0)

    cache, x = torch.randn(4, 4), torch.randn(2, 4)
    expected = update(same := cache.clone(), x)
    assert_close(found := ours(update)(cache, x), expected)
    assert_close(cache, same)
    assert found[0].data_ptr() == cache[1].data_ptr()
    assert raycompile.stats().graphs_remote == 1


@pytest.mark.slow
def test_a_write_to_overlapping_inputs_is_compiled_here():
    def update(a, b):
        return a.add_(1) * b

    base = torch.randn(8)
    expected = update((same := base.clone())[:6], same[2:])
    assert_close(ours(update)(base[:6], base[2:]), expected)
    assert_compiled_here("graph_cannot_be_sent")


@pytest.mark.slow
def test_the_users_error_is_stocks():
    def not_differentiable(x):
        return torch.special.zeta(x, x + 1)

    def error(backend):
        torch.compiler.reset()
        with pytest.raises(Exception, match="zeta") as raised:
            torch.compile(not_differentiable, backend=backend)(torch.rand(4, requires_grad=True) + 2)
        inner = getattr(raised.value, "inner_exception", raised.value)
        return type(raised.value), type(inner), str(inner)

    assert error("raycompile") == error("inductor")
    assert_compiled_here("graph_failed_on_actor")


@pytest.mark.slow
def test_a_users_lowering_is_not_left_out(monkeypatch):
    features.install()
    sin = torch.ops.aten.sin.default
    stock, calls = lowering.lowerings[sin], []
    monkeypatch.setitem(lowering.lowerings, sin, users(lambda x: calls.append(x) or stock(x)))
    assert_close(ours(kernels.pointwise)(x := torch.randn(8)), kernels.pointwise(x))
    assert calls
    assert raycompile.stats().graphs_remote == 0
    assert "graph_has_added_code" in raycompile.stats().fallback_reasons


@pytest.mark.slow
def test_an_actor_with_other_torch_source_compiles_nothing(monkeypatch):
    monkeypatch.setattr(keys, "torch_key", lambda: b"edited")
    assert_close(ours(kernels.pointwise)(x := torch.randn(8)), kernels.pointwise(x))
    assert_compiled_here("graph_actor_differs")


def test_actors_are_asked_for_while_dynamo_traces(monkeypatch):
    class Traced(BaseException):
        pass

    def stop(*_):
        raise Traced

    def long(x):
        for _ in range(400):
            x = x.sin()
        return x

    asked = []
    monkeypatch.setattr(Client, "warm", lambda _, it: asked.append((it.toolchain.kind, it.workers)))
    monkeypatch.setattr("raycompile.frontend.pipeline.compile_graph", stop)
    with pytest.raises(Traced):
        ours(long)(torch.ones(2))
    eventually(lambda: ("graph", 8) in asked)


@pytest.mark.slow
def test_a_graph_with_no_input_on_the_gpu_may_still_need_its_facts(fake_h100):
    fake_gpu.compile_call(lambda: torch.arange(99, device="cuda:0").sin(), "raycompile")
    assert raycompile.stats().graphs_remote == 1
    assert_all_built_by_actors()


def test_a_graph_that_computes_nothing_is_no_fallback():
    assert_close(ours(lambda x: x.contiguous())(torch.ones(2)), torch.ones(2))
    assert raycompile.stats().fallback_reasons == {}


def test_a_patch_of_what_an_operator_calls_is_not_left_out(monkeypatch):
    stock = torch.layer_norm
    monkeypatch.setattr(torch, "layer_norm", users(lambda *args: stock(*args) + 1))
    norm, x = torch.nn.LayerNorm(8), torch.randn(2, 8)
    assert_close(ours(norm)(x), norm(x))
    assert raycompile.stats().graphs_remote == 0


def test_autocasts_type_applies_while_it_is_off():
    def product(x):
        with torch.autocast("cpu"):
            return x @ x

    with torch.autocast("cpu", torch.float16, enabled=False):
        assert ours(product)(torch.randn(4, 4)).dtype == torch.float16
    assert raycompile.stats().graphs_remote == 1


def test_a_patch_of_inductor_is_found(monkeypatch):
    features.install()
    assert registered.find() == []
    monkeypatch.setattr(Scheduler, "can_fuse", patch := users(lambda *args: False))
    assert [addition.code for addition in registered.find()] == [patch]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"raycompile.backward_ahead": False}, "backward_ahead_is_off"),
        ({"fx_graph_cache": False}, "graph_caches_are_off"),
        ({"max_autotune": True}, "graph_needs_timings"),
    ],
)
@pytest.mark.slow
def test_options_that_keep_a_graph_here(options, reason):
    x = torch.randn(8, requires_grad=True)
    assert_close(ours(kernels.pointwise, options=options)(x), kernels.pointwise(x))
    assert_compiled_here(reason)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "resnet", "gpt2 checkpointed", "llama flex"])
def test_a_gpus_code_is_made_without_a_gpu_and_once_for_all_ranks(cluster, family):
    pytest.importorskip("triton")
    script = [sys.executable, "-m", "tests.support.stub_driver", *family.split()]
    env = os.environ | {"RAYCOMPILE_ADDRESS": cluster.address}
    found = json.loads(subprocess.run(script, env=env, check=True, stdout=subprocess.PIPE).stdout)
    assert found["raycompile"] == found["inductor"] != found["first rank"]
    assert [found["stats"][it] for it in ("graphs_ahead", "fallback_reasons")] == [2, {}]
    if "flex" in family:  # Making its mask takes further graphs.
        assert any("flex_attention_backward" in module for module in found["raycompile"])
        return
    assert ["@triton.jit" in module for module in found["raycompile"]] == [True, True]
    assert found["stats"]["graphs_remote"] == 1
    assert found["generators"] == ([0, 3] if "checkpointed" in family else [None, None])
