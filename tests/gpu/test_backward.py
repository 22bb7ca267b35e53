"""A helper that sees no GPU generates the code that this process would."""

import pytest
import torch
from torch._inductor.graph import GraphLowering
from torch.testing import assert_close

import raycompile
from tests.support.checks import assert_all_built_by_actors, comparable
from tests.support.families import FAMILIES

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
