"""Graphs that an actor without a GPU has compiled."""

import contextlib
from pathlib import Path

import pytest
import torch
from torch._inductor.graph import GraphLowering
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import raycompile
from raycompile.frontend.warmup import libraries
from tests.support.checks import assert_all_built_by_actors, assert_same_code
from tests.support.families import FAMILIES
from tests.support.kernels import matmul_relu, saves_a_product

pytestmark = pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")


@pytest.mark.parametrize(
    ("family", "mode"), [("gpt2", None), ("llama", "reduce-overhead"), ("bert", None), ("resnet", None)]
)
def test_the_code_is_stocks(empty_caches, monkeypatch, cluster, family, mode):
    # For matmuls this small, noise would decide whether padding is faster.
    monkeypatch.setattr("torch._inductor.fx_passes.pad_mm.get_do_bench", lambda: lambda _: 1.0)
    make, make_inputs = FAMILIES[family]
    with torch.device("cuda"):
        model = make().eval().bfloat16()
        inputs = {name: it.bfloat16() if it.is_floating_point() else it for name, it in make_inputs().items()}

    def train(backend):
        empty_caches()
        monkeypatch.setattr(GraphLowering, "save_output_code", (modules := []).append)
        compiled = torch.compile(model, backend=backend, mode=mode)
        for _ in range(3):
            model.zero_grad()
            with torch.device("cuda") if family == "bert" else contextlib.nullcontext():
                compiled(**inputs).last_hidden_state[..., 0].sum().backward()
        gradients = [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]
        return modules, gradients

    (stocks, expected), (ours, gradients) = train("inductor"), train("raycompile")
    assert_all_built_by_actors()
    assert raycompile.stats().graphs_ahead == 1
    assert_close(gradients, expected, atol=2e-2, rtol=2e-2)
    assert_same_code(ours, stocks)

    maps = [Path(f"/proc/{it.pid}/maps").read_text() for it in cluster.processes("raycompile.workers")]
    assert {"/dev/nvidia" in it for it in maps if "cuda_stub" in it} == {False}


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_checkpointed_attention_and_dropout_draw_stocks_numbers(new_machine, mode):
    with torch.device("cuda"):
        x, weight = torch.randn(2, 4, 64, 32).half(), torch.randn(32, 32).div(6).half().requires_grad_()

    def block(x, weight):
        x = x @ weight
        return functional.dropout(functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3), 0.2)

    def two_blocks(x, weight):
        return checkpoint(
            block, checkpoint(block, x, weight, use_reentrant=False), weight, use_reentrant=False
        )

    def train(backend):
        new_machine()
        torch.manual_seed(0)
        compiled, found = torch.compile(two_blocks, backend=backend, mode=mode), []
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            output = compiled(x, weight)
            found.append([output.clone(), torch.autograd.grad(output.float().mean(), weight)[0].clone()])
        return found

    expected = train("inductor")
    assert not torch.equal(expected[2][0] == 0, expected[3][0] == 0)
    assert_close(train("raycompile"), expected, atol=1e-4, rtol=1e-2)
    assert raycompile.stats().graphs_ahead == 1
    assert_all_built_by_actors()
    assert_close(train("raycompile"), expected, atol=1e-4, rtol=1e-2)
    assert raycompile.stats().graph_cache_hits == 3


def test_constants_that_are_made_on_the_gpu():
    def scale(x):
        shifted = x + torch.tensor(0.5, device=x.device)
        return (shifted * torch.tensor([1.0, -2.0, 3.0], device=x.device)).sin()[:, [2, 0]]

    x = torch.randn(8, 3, device="cuda", requires_grad=True)
    found, expected = torch.compile(scale, backend="raycompile")(x), scale(x)
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (found, expected)))
    assert (raycompile.stats().graphs_remote, raycompile.stats().graphs_ahead) == (1, 1)
    assert_all_built_by_actors()


def test_padding_is_timed_on_this_gpu():
    a, b = (torch.randn(shape, device="cuda").bfloat16() for shape in ((2048, 2048), (2048, 5001)))
    assert_close(torch.compile(matmul_relu, backend="raycompile")(a, b), matmul_relu(a, b), atol=1, rtol=0.02)
    assert raycompile.stats().graphs_remote == 1
    assert_all_built_by_actors()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_stored_graph_can_be_retained(new_machine, mode):
    x = torch.randn(8, 8, device="cuda", requires_grad=True)
    expected = torch.autograd.grad(saves_a_product(x).sum(), x)
    torch.compile(saves_a_product, backend="raycompile", mode=mode)(x).sum().backward()
    new_machine()
    compiled = torch.compile(saves_a_product, backend="raycompile", mode=mode)
    for retains in ([False], [False], [False], [True, False]):
        torch.compiler.cudagraph_mark_step_begin()
        loss = compiled(x).sum()
        for retain in retains:
            assert_close(torch.autograd.grad(loss, x, retain_graph=retain), expected, atol=1e-3, rtol=1e-3)
    assert raycompile.stats().graph_cache_hits == 3


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_warm_up_of_cudnn_leaves_the_random_numbers_alone(empty_caches, monkeypatch, mode):
    def attend(x):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(x.sin(), x, x, dropout_p=0.5).cos()

    def three_steps(backend):
        empty_caches()
        torch.manual_seed(0)
        x = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        compiled, results = torch.compile(attend, backend=backend, mode=mode), []
        for _ in range(3):
            torch.compiler.cudagraph_mark_step_begin()
            output = compiled(x)
            results += [output.clone(), torch.autograd.grad(output.sum(), x)[0].clone()]
        return results, torch.rand(64, device="cuda")

    warmed, backward = [], libraries._backward
    monkeypatch.setattr(libraries, "_made", set())
    monkeypatch.setattr(libraries, "_backward", lambda it: warmed.append(backward(it) or it.shape))
    assert_close(three_steps("inductor"), three_steps("raycompile"), atol=2e-2, rtol=2e-2)
    assert warmed == [(2, 4, 128, 64)]
    assert raycompile.stats().graphs_remote == 1
    assert_all_built_by_actors()
