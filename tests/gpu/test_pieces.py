"""Graphs in pieces, on a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters as torch_counters
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import raycompile
from tests.gpu import test_models
from tests.support.checks import assert_all_built_by_actors
from tests.support.families import DEEP_FAMILIES
from tests.support.pieces import Stack, assert_matches_eager, counts, residual

pytestmark = pytest.mark.usefixtures("on_cluster")

CLOSE = {"atol": 2e-4, "rtol": 2e-3}


@pytest.fixture(autouse=True)
def _in_pieces():
    raycompile.configure(pieces="on")
    torch_counters.clear()


def compiled(mode=None):
    return lambda model: torch.compile(model, backend="raycompile", mode=mode)


def batches(*shape):
    return [[torch.randn(shape, device="cuda")] for _ in range(5)]


@pytest.mark.parametrize("mode", test_models.MODES)
def test_each_layer_has_its_own_weights_and_outputs(new_machine, mode):
    for _ in range(2):
        new_machine()
        with torch._inductor.config.patch({"test_configs.max_mm_configs": 2}):
            assert_matches_eager(Stack(residual, 6, 64).cuda(), compiled(mode), *batches(32, 64), **CLOSE)
        assert counts() == (3, 5)
        assert torch_counters["inductor"]["cudagraph_skips"] == 0
    assert raycompile.stats().graph_cache_hits == 9


@pytest.mark.parametrize("job", [test_models.decoder_training, test_models.generation])
def test_a_decoder_with_cuda_graphs(job):
    def run(compile_):
        torch.manual_seed(0)
        return job(compile_)

    assert max(test_models.errors(run(compiled("reduce-overhead")), run(lambda model: model))) < 0.03
    assert sum(counts()) >= 3
    assert torch_counters["inductor"]["cudagraph_skips"] == 0
    assert_all_built_by_actors()


@pytest.mark.parametrize("family", DEEP_FAMILIES)
def test_real_models_match_eager(family):
    make, make_inputs = DEEP_FAMILIES[family]
    with torch.device("cuda"):
        model, steps = make().eval(), [make_inputs() for _ in range(3)]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches_eager(model.cuda(), compiled(), *steps, **CLOSE)
    assert counts()[1] >= 1
    if family == "gpt2":  # On an actor, AOTAutograd saves no entry for the piece that makes its mask.
        assert raycompile.stats().graphs_remote >= 2
        assert_all_built_by_actors(graphs_may_stay_for=["graph_cannot_be_sent"])
    else:
        assert_all_built_by_actors()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_layers_that_are_sent_while_dynamo_traces(sent_graph_jobs, monkeypatch, mode):
    monkeypatch.setattr("raycompile.frontend.warmup.first_layers.NODES_FOR_A_GUESS", (24,))
    assert_matches_eager(Stack(residual, 12, 64).cuda(), compiled(mode), *batches(32, 64), **CLOSE)
    traced = [it.name for it in sent_graph_jobs if it.build.stage == "trace"]
    assert ["guessed" in it for it in traced] == [True, True, False]
    assert torch_counters["inductor"]["cudagraph_skips"] == 0
    assert_all_built_by_actors()


def test_flex_attention():
    mask = create_block_mask(lambda batch, head, query, key: query >= key, None, None, 128, 128)

    def layer(stack, index, x):
        y = x @ stack.weights[index]
        return x + flex_attention(y, y, y, score_mod=lambda score, *_: score / 2, block_mask=mask)

    assert_matches_eager(Stack(layer, 4, 32).cuda(), compiled(), *batches(1, 2, 128, 32)[:2], **CLOSE)
    assert counts()[1] >= 2


def test_a_users_triton_kernel():
    from tests.support.user_kernels import double_and_add

    def layer(stack, index, x):
        return double_and_add(x, (x @ stack.weights[index]).tanh()).sin()

    with torch.no_grad():
        assert_matches_eager(Stack(layer, 5, 64).cuda(), compiled(), *batches(32, 64), **CLOSE)
    assert counts()[1] >= 2


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_checkpointed_dropout_is_recomputed_with_each_layers_own_mask(every_graph_is_sent, mode):
    def stack(x, weights):
        def block(weight):
            return torch.nn.functional.dropout(x @ weight, 0.5).sin()

        return [torch.utils.checkpoint.checkpoint(block, it, use_reentrant=False) * 1 for it in weights]

    x = torch.eye(32, device="cuda")
    weights = [torch.full((32, 32), 0.25, device="cuda", requires_grad=True) for _ in range(4)]
    function = compiled(mode)(stack)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        outputs = function(x, weights)
        kept = torch.stack(outputs) != 0
        gradients = torch.autograd.grad(sum(outputs).sum(), weights)
        assert torch.equal(torch.stack(gradients) != 0, kept)
        assert len(kept.unique(dim=0)) == 4
    assert counts() == (1, 3)
    assert raycompile.stats().graphs_ahead == 1
