"""In the default mode, the generated code is stock's, though a graph actor made it."""

import pytest
import torch
from torch._inductor.graph import GraphLowering

import raycompile
from tests.support.checks import assert_all_built_by_actors, comparable
from tests.support.families import FAMILIES

pytestmark = [pytest.mark.usefixtures("on_cluster"), pytest.mark.any_torch]


@pytest.mark.parametrize(
    ("family", "dynamic", "trains"),
    [("gpt2", False, True), ("llama", True, False), ("bert", True, False), ("resnet", False, False)],
)
@pytest.mark.slow
def test_the_code_is_stocks(empty_caches, monkeypatch, every_graph_is_sent, family, dynamic, trains):
    make, make_inputs = FAMILIES[family]
    model, inputs = make().train(trains), make_inputs()

    @torch._dynamo.config.patch(specialize_float=True)  # Or the graph would stay here.
    def code(backend):
        empty_caches()
        modules = []
        monkeypatch.setattr(GraphLowering, "save_output_code", modules.append)
        torch.manual_seed(0)
        with torch.set_grad_enabled(trains):
            output = torch.compile(model, backend=backend, dynamic=dynamic)(**inputs).last_hidden_state
        if trains:
            output.sum().backward()
        return list(map(comparable, modules)), output

    (stocks, expected), (ours, output) = code("inductor"), code("raycompile")
    assert len(ours) >= 1 + trains
    assert ours == stocks
    assert torch.equal(output, expected)
    assert (raycompile.stats().graphs_remote, raycompile.stats().graphs_ahead) == (1, trains)
    assert_all_built_by_actors()
