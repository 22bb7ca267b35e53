"""Where graphs are cut. Large models are on the meta device, which the estimates take for a CPU."""

import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

from raycompile.cut import costs, repeats, split
from raycompile.cut.flow import value_of
from tests.support.pieces import Stack, plan_for, residual
from tests.support.ranks import as_rank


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
    assert plan_for(function, torch.randn(4, 8, requires_grad=True), *more).pieces == [0, 1, 1]


@pytest.mark.parametrize("has_one_buffer", [False, True])
def test_no_cut_parts_a_scratch_buffer_from_a_write_to_it(has_one_buffer):
    def stack(x, weight):
        scratch = torch.empty_like(x)
        for _ in range(4):
            x = torch.mm(x, weight, out=scratch if has_one_buffer else torch.empty_like(x)).sin()
        return x

    plan = plan_for(stack, torch.randn(8, 8), torch.randn(8, 8))
    copied = [] if isinstance(plan, str) else [it for segment in plan.segments for it in segment.copied]
    assert (copied, isinstance(plan, str)) == ([], has_one_buffer)


def test_on_cuts_a_graph_without_repeats_and_auto_does_not():
    def function(x):
        for power in range(300):
            x = x.sin() * power
        return x

    assert plan_for(function, torch.randn(8)).pieces == list(range(8))
    assert plan_for(function, torch.randn(8), pieces="auto") == "step_would_slow"
    assert plan_for(function, torch.randn(8), pieces="off") == "pieces_is_off"


def test_auto_leaves_whole_what_inductor_would_fuse_across_the_cuts():
    model = Stack(lambda stack, index, x: x.sin() * 2 + x, depth=100)
    assert plan_for(model, torch.randn(8, 8), pieces="auto") == "step_would_slow"


def test_auto_cuts_layers_that_all_differ_into_parts():
    def layer(stack, index, x):
        return (x @ stack.weights[index]).relu() * index + x

    with torch.device("meta"):
        model, x = Stack(layer, depth=100, width=2048), torch.randn(512, 2048)
    pieces = plan_for(model, x, pieces="auto").pieces
    assert pieces == sorted(set(pieces))
    assert len(pieces) >= 3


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

    shallow, deep = llama_plan(8, 4096, 512), llama_plan(11, 4096, 512)
    assert (shallow.pieces, deep.pieces) == ([0, *[1] * 7, 2, 3], [0, *[1] * 10, 2, 3])
    assert pieces(shallow) == pieces(deep)


@pytest.mark.slow
def test_quick_layers_go_several_to_a_piece(monkeypatch):
    monkeypatch.setattr(costs, "_CPU", costs._GPU)
    monkeypatch.setattr(costs, "_CALL_S", costs._TRAINING_CALL_S)
    assert llama_plan(9, 2048, 64).pieces == [0, 1, 1, 1, 1, 2]


def test_a_cut_comes_before_a_matmuls_operand_is_wrapped_in_a_dtensor():
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

    def stack(x, weights):
        for weight in weights:
            x = torch.matmul(DTensor.from_local(x.sin(), mesh, [Replicate()]), weight).to_local().cos()
        return x

    with as_rank(0):
        mesh = DeviceMesh("cpu", list(range(torch.distributed.get_world_size())))
        weights = [DTensor.from_local(torch.randn(64, 64), mesh, [Replicate()]) for _ in range(5)]
        layers = plan_for(stack, torch.randn(64, 64), weights).segments[1:-1]
    assert {type(value_of(it.node)).__name__ for layer in layers for it in layer.outputs} == {"FakeTensor"}
