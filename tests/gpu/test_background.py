"""A swap on a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters as torch_counters
from torch.nn.functional import dropout
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import raycompile
from raycompile.background.swap import Swap
from tests.gpu import test_models
from tests.support import kernels
from tests.support.checks import assert_all_built_by_actors

pytestmark = pytest.mark.usefixtures("on_cluster")


@pytest.fixture(autouse=True)
def _swaps_only_when_told(monkeypatch):
    monkeypatch.setattr(Swap, "advance", lambda _: None)
    raycompile.configure(background=True, pieces="on")
    torch_counters.clear()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("job", [test_models.decoder_training, test_models.generation])
def test_between_the_first_forward_and_what_follows(job, mode):
    def compile_(model):
        compiled = torch.compile(model, backend="raycompile", mode=mode)
        return lambda *args, **kwargs: (compiled(*args, **kwargs), raycompile.wait())[0]

    def run(compile_):
        torch.manual_seed(0)
        return job(compile_)

    assert max(test_models.errors(run(compile_), run(lambda model: model))) < 0.03
    assert 0 < raycompile.stats().eager_calls < test_models.STEPS
    assert torch_counters["inductor"]["cudagraph_skips"] == 0
    assert_all_built_by_actors()


def test_code_that_has_never_run_stays_out_of_the_users_capture():
    compiled, x = torch.compile(kernels.pointwise, backend="raycompile"), torch.randn(99, device="cuda")
    compiled(x)
    raycompile.wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = compiled(x)
    x.normal_()
    graph.replay()
    assert_close(output, kernels.pointwise(x))
    assert raycompile.stats().eager_calls == 2


def test_checkpointed_dropout_has_eagers_gradients_before_the_swap():
    x, weight = (torch.randn(64, 64, device="cuda", requires_grad=True) for _ in range(2))

    def model(x):
        return checkpoint(lambda x: dropout((x @ weight).sin(), 0.5).cos(), x, use_reentrant=False)

    def gradients(function):
        torch.manual_seed(0)
        return torch.autograd.grad(function(x).sum(), (x, weight))

    assert_close(gradients(torch.compile(model, backend="raycompile")), gradients(model))
    assert raycompile.stats().eager_calls == 1
