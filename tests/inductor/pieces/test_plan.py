"""Where graphs are cut. Large models are on the meta device, which the estimates take for a CPU."""

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from raycompile.inductor.pieces import costs, repeats, split
from tests.support.pieces import Stack, plan_for, residual


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=30),
    st.integers(2, 9),
    st.lists(st.integers(10, 99), unique=True),
)
def test_a_run_of_layers_is_found_between_any_other_steps(body, depth, around):
    layer, half = [*body, 6], len(around) // 2
    tokens = around[:half] + layer * depth + around[half:]
    run = repeats.longest_run(tokens, 0, len(tokens), 2)
    assert run.saving >= (depth - 1) * len(layer)
    assert tokens[run.start : run.end - run.period] == tokens[run.start + run.period : run.end]


class Named(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.middle, self.down = (torch.nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        return self.down(self.middle(self.up(x).relu()).relu()).relu()


def loop(x, weight):
    for _ in range(3):
        x = (x @ weight).relu()
    return x


@pytest.mark.parametrize(("function", "more"), [(Named(), []), (loop, [torch.randn(8, 8)])])
def test_repeats_need_no_module_list(function, more):
    assert plan_for(function, torch.randn(4, 8, requires_grad=True), *more).pieces == [0, 0, 0]


def test_on_cuts_a_graph_without_repeats_and_auto_does_not():
    def function(x):
        for power in range(300):
            x = x.sin() * power
        return x

    assert plan_for(function, torch.randn(8)).pieces == list(range(8))
    assert plan_for(function, torch.randn(8), pieces="auto") == "no_repeats"
    assert plan_for(function, torch.randn(8), pieces="off") == "pieces_is_off"


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda stack, index, x: x.sin() * 2 + x, "step_would_slow"),
        (
            lambda stack, index, x: torch.conv2d(x, stack.weights[index][..., None, None]).relu() + x,
            "convolutions",
        ),
    ],
)
def test_auto_leaves_whole_what_cuts_would_slow(layer, reason):
    assert plan_for(Stack(layer, depth=100), torch.randn(1, 8, 8, 8), pieces="auto") == reason


def test_auto_leaves_small_graphs_and_users_passes_alone():
    x = torch.randn(4, 8)
    assert plan_for(Stack(residual), x, pieces="auto") == "small_graph"
    assert plan_for(Stack(residual), x, options={"freezing": True}) == "option_needs_whole_graph"


def llama_plan(depth, width, tokens):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 32}
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=depth, **sizes))
        ids = torch.zeros(4, tokens, dtype=torch.long)
    return plan_for(model, input_ids=ids, labels=ids, use_cache=False, pieces="auto")


@pytest.mark.slow
def test_models_of_any_depth_have_the_same_pieces():
    def pieces(plan):
        return [
            split.extract(plan.flow, it).code
            for it in dict(zip(plan.pieces, plan.segments, strict=True)).values()
        ]

    shallow, deep = llama_plan(6, 4096, 512), llama_plan(9, 4096, 512)
    assert (shallow.pieces, deep.pieces) == ([0, *[1] * 6, 2], [0, *[1] * 9, 2])
    assert pieces(shallow) == pieces(deep)


@pytest.mark.slow
def test_quick_layers_go_several_to_a_piece(monkeypatch):
    monkeypatch.setattr(costs, "_CPU", costs._GPU)
    assert llama_plan(19, 2048, 64).pieces == [0, 1, 1, 2]
