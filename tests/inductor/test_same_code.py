"""In the default mode, the generated code is stock's."""

import re

import pytest
import torch
import transformers as hf
from torch._inductor.graph import GraphLowering

import raycompile
from tests.support.checks import assert_all_built_by_actors

pytestmark = [pytest.mark.usefixtures("on_cluster"), pytest.mark.any_torch]

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}


def tokens():
    return {"input_ids": torch.randint(99, (3, 9))}


FAMILIES = {
    "gpt2": (lambda: hf.GPT2Model(hf.GPT2Config(**SIZES, use_cache=False)), tokens),
    "llama": (lambda: hf.LlamaModel(hf.LlamaConfig(**SIZES, intermediate_size=64, use_cache=False)), tokens),
    "bert": (lambda: hf.BertModel(hf.BertConfig(**SIZES, intermediate_size=64)), tokens),
    "resnet": (
        lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])),
        lambda: {"pixel_values": torch.randn(4, 3, 16, 16)},
    ),
}


@pytest.mark.parametrize(
    ("family", "dynamic", "trains"),
    [("gpt2", False, True), ("llama", True, False), ("bert", True, False), ("resnet", False, False)],
)
def test_the_code_is_stocks(empty_caches, monkeypatch, backward_ahead, family, dynamic, trains):
    make, make_inputs = FAMILIES[family]
    model, inputs = make().train(trains), make_inputs()

    def code(backend):
        empty_caches()
        modules = []
        monkeypatch.setattr(GraphLowering, "save_output_code", modules.append)
        torch.manual_seed(0)
        with torch.set_grad_enabled(trains):
            output = torch.compile(model, backend=backend, dynamic=dynamic)(**inputs).last_hidden_state
        if trains:
            backward_ahead()
            output.sum().backward()
        return [re.sub(r"(?m)^# (AOT ID|kernel path).*", "", module) for module in modules], output

    (stocks, expected), (ours, output) = code("inductor"), code("raycompile")
    assert len(ours) >= 1 + trains
    assert ours == stocks
    assert torch.equal(output, expected)
    assert raycompile.stats().graphs_ahead == trains
    assert_all_built_by_actors()
