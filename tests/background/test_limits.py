"""What stays in the foreground, and what happens when a background compile cannot go on."""

import gc
import json
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import raycompile
from raycompile.background import eager, obstacles, pending
from tests.support import kernels
from tests.support.cluster import eventually, free_port
from tests.support.ranks import as_rank


def ours(function, **how):
    return torch.compile(function, backend="raycompile", **how)


def obstacle(function, *inputs):
    found = []

    def backend(graph, examples):
        found.append(obstacles.find(graph, examples, eager.build(graph, examples)))
        return graph

    torch.compile(function, backend=backend)(*inputs)
    return found[0]


@pytest.mark.parametrize("timeout", [-1, "3", float("nan")])
def test_a_bad_timeout_is_named(timeout):
    with pytest.raises(ValueError, match="timeout is"):
        raycompile.wait(timeout)


def test_flex_attention_is_not_run_eagerly(empty_caches):
    x = torch.randn(1, 1, 128, 16)
    assert obstacle(lambda x: flex_attention(x, x, x), x) == "background_cannot_run_eagerly"


def test_ranks_must_get_the_same_gradients_before_and_after_their_swaps(empty_caches):
    def two_heads(x, weight):
        return x.sin(), (x * weight).cos()

    def loss_and_logits(x, weight):
        return (logits := x * weight).sum(), logits, x.argmax()

    inputs = [torch.randn(4, requires_grad=True) for _ in range(2)]
    assert obstacle(two_heads, *inputs) is None
    torch.compiler.reset()
    with as_rank(0):
        assert obstacle(two_heads, *inputs) == "background_ranks_could_differ"
        assert obstacle(loss_and_logits, *inputs) is None
        torch.compiler.reset()
        inputs[1].register_post_accumulate_grad_hook(print)
        assert obstacle(loss_and_logits, *inputs) == "background_ranks_could_differ"


@pytest.mark.slow
def test_a_graph_that_no_actor_can_take_is_compiled_at_once(on_cluster):
    x = torch.randn(8)
    assert_close(ours(kernels.pointwise, options={"max_autotune": True})(x), kernels.pointwise(x))
    assert (raycompile.stats().eager_calls, raycompile.stats().fallback_reasons) == (
        0,
        {"graph_needs_timings": 1},
    )


@pytest.mark.slow
def test_many_shapes_fill_no_queue_and_a_reset_frees_it(on_cluster, held, monkeypatch):
    monkeypatch.setattr(pending, "MOST_PENDING", 2)
    compiled = ours(kernels.pointwise, dynamic=False)
    for size in (3, 4, 5):
        assert_close(compiled(x := torch.randn(size)), kernels.pointwise(x))
    assert (raycompile.stats().eager_calls, raycompile.stats().fallback_reasons) == (
        2,
        {"background_is_full": 1},
    )
    assert not raycompile.wait(0.1)
    torch.compiler.reset()
    eventually(lambda: gc.collect() >= 0 and raycompile.wait(0), 10)


@pytest.mark.parametrize("fallback", [True, False])
@pytest.mark.slow
def test_a_failed_compile_is_reported_once(on_cluster, warnings_given, held, fallback):
    def not_differentiable(x):
        return torch.special.zeta(x, x + 1)

    raycompile.configure(fallback=fallback)
    compiled, x = ours(not_differentiable), torch.rand(4, requires_grad=True) + 2
    compiled(x)
    if fallback:
        assert raycompile.wait()
    else:
        with pytest.raises(Exception, match="zeta"):
            raycompile.wait()
    for _ in range(3):
        assert_close(compiled(x), not_differentiable(x))
    assert raycompile.wait(0)
    assert ["zeta" in it for it in warnings_given()] == [True] * fallback
    assert raycompile.stats().fallback_reasons["background_failed"] == 1


@pytest.mark.slow
def test_losing_the_cluster_before_the_swap_costs_only_time(empty_caches, new_cluster, tmp_path, command):
    raycompile.configure(address=(cluster := new_cluster(0)).address, record=tmp_path)
    model, x = kernels.mlp(), torch.randn(4, 64)
    compiled, expected = ours(model), kernels.gradients(model, x)
    assert_close(kernels.gradients(compiled, x), expected)
    assert not raycompile.wait(1)
    cluster.head.kill()

    def runs_compiled():
        assert_close(kernels.gradients(compiled, x), expected, atol=1e-4, rtol=1e-3)
        return "Compiled" in type(compiled(x).grad_fn).__name__

    eventually(runs_compiled, 120)
    assert raycompile.stats().fallback_reasons.keys() == {"no_cluster"}
    spans = json.loads(command("report", tmp_path, "--json").stdout)["lanes"]["driver"]
    assert any(span["name"].endswith("swapped in") for span in spans)


@pytest.mark.slow
def test_without_fallback_a_cluster_that_dies_in_mid_graph_is_no_hang(empty_caches, new_cluster, held):
    raycompile.configure(address=(cluster := new_cluster(1)).address, fallback=False, worker_wait_s=20)
    ours(kernels.mlp())(torch.randn(4, 64))
    (swap,) = pending._current()
    eventually(lambda: swap._compile.dispatch.is_running)
    cluster.head.kill()
    with pytest.raises(Exception, match="With `fallback` on"):
        raycompile.wait()


_PENDING = """
import signal, sys, torch, raycompile
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
torch.compile(lambda x: x.sin(), backend="raycompile")(torch.ones(3))
print(raycompile.stats().eager_calls, flush=True)
if sys.argv[1] == "interrupt":
    raycompile.wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["exit", "interrupt"])
def test_leaving_does_not_wait(empty_caches, new_cluster, how):
    """That cluster has no CPU, so the compile would be pending for minutes."""
    env = {
        "RAYCOMPILE_ADDRESS": new_cluster(0).address,
        "RAYCOMPILE_BACKGROUND": "1",
        "RAYCOMPILE_FALLBACK": "0",
    }
    with subprocess.Popen([sys.executable, "-c", _PENDING, how], env=os.environ | env, stdout=-1) as user:
        assert user.stdout.readline() == b"1\n"
        if how == "interrupt":
            time.sleep(1)
            user.send_signal(signal.SIGINT)
        try:
            assert user.wait(30) == (0 if how == "exit" else -signal.SIGINT)
        finally:
            user.kill()


_RANK = """
import copy, sys, torch, raycompile
from torch.nn.parallel import DistributedDataParallel
from raycompile.background.swap import Swap
from tests.support.pieces import Stack, residual, step

Swap.advance, rank = lambda _: None, int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
reference = copy.deepcopy(model := Stack(residual))
compiled = torch.compile(DistributedDataParallel(model), backend="raycompile")
eager = DistributedDataParallel(reference)
torch.manual_seed(rank)
for number in range(5):
    x = [torch.randn(4, 8)]
    torch.testing.assert_close(step(model, compiled, x), step(reference, eager, x))
    if number == 2 * rank:
        raycompile.wait()
print(raycompile.stats().eager_calls, raycompile.stats().fallback_reasons)
"""


@pytest.mark.slow
@pytest.mark.any_torch
def test_two_ranks_swap_at_different_steps(empty_caches, cluster, tmp_path):
    settings = {
        "ADDRESS": cluster.address,
        "FALLBACK": "0",
        "BACKGROUND": "1",
        "PIECES": "on",
        "WORKER_WAIT_S": "120",
        "STORE_MODE": "off",
    }
    env = (
        os.environ
        | {f"RAYCOMPILE_{name}": it for name, it in settings.items()}
        | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    meeting = f"tcp://127.0.0.1:{free_port()}"
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", _RANK, str(rank), meeting],
            env=env | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / str(rank))},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    assert [rank.communicate(timeout=300)[0] for rank in ranks] == ["1 {}\n", "3 {}\n"]


def test_a_graph_that_cannot_be_deferred_warns_before_its_compile(on_cluster, warnings_given):
    def look(graph):
        given.extend(warnings_given())

    given = []
    ours(kernels.pointwise, options={"post_grad_custom_post_pass": look, "fx_graph_cache": False})(
        torch.ones(8)
    )
    assert "`background` is on, but the program waits for" in given[0]
    assert "No actor compiled it" in given[0]
