"""Backward graphs that another process compiled."""

import pytest
import torch
from torch._inductor.graph import GraphLowering
from torch.testing import assert_close

import raycompile
from tests.support.checks import assert_all_built_by_actors, comparable
from tests.support.families import FAMILIES
from tests.support.kernels import saves_a_product

pytestmark = pytest.mark.usefixtures("on_cluster")


@pytest.mark.parametrize(("family", "cuda_graphs"), [("gpt2", False), ("llama", True), ("bert", False)])
def test_the_backward_code_is_stocks(empty_caches, backward_ahead, monkeypatch, family, cuda_graphs):
    make, make_inputs = FAMILIES[family]
    with torch.device("cuda"):
        model, inputs = make().eval().bfloat16(), make_inputs()

    def train(backend):
        empty_caches()
        monkeypatch.setattr(GraphLowering, "save_output_code", (modules := []).append)
        # Padding is decided by timing.
        options = {"triton.cudagraphs": cuda_graphs, "shape_padding": False}
        compiled = torch.compile(model, backend=backend, options=options)
        for _ in range(3):
            model.zero_grad()
            loss = compiled(**inputs).last_hidden_state[..., 0].sum()
            backward_ahead()
            loss.backward()
        gradients = [weight.grad.clone() for weight in model.parameters() if weight.grad is not None]
        return list(map(comparable, modules)), gradients

    (stocks, expected), (ours, gradients) = train("inductor"), train("raycompile")
    assert raycompile.stats().graphs_ahead == 1
    assert ours == stocks
    assert_close(gradients, expected, atol=2e-2, rtol=2e-2)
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
