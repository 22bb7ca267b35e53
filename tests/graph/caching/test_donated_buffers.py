"""A stored backward graph, in a program that still needs the tensors which that graph overwrites."""

import pytest
import torch
from torch._dynamo.utils import counters as torch_counters
from torch.testing import assert_close

import raycompile
from tests.support.checks import assert_all_built_by_actors
from tests.support.kernels import saves_a_product

pytestmark = pytest.mark.usefixtures("on_cluster")


@pytest.mark.parametrize("autograd_cache", [True, False])
def test_a_retained_graph_keeps_its_saved_tensors(new_machine, autograd_cache):
    x = torch.randn(8, 8, requires_grad=True)
    expected = torch.autograd.grad(saves_a_product(x).sum(), x)
    with torch._functorch.config.patch(enable_autograd_cache=autograd_cache):
        torch.compile(saves_a_product, backend="raycompile")(x).sum().backward()
        new_machine()
        loss = torch.compile(saves_a_product, backend="raycompile")(x).sum()
        for retain in (True, True, False):
            assert_close(torch.autograd.grad(loss, x, retain_graph=retain), expected, atol=1e-4, rtol=1e-4)
    assert raycompile.stats().graph_cache_hits == (3 if autograd_cache else 1)
    assert torch_counters["aot_autograd"]["autograd_cache_hit"] == autograd_cache


@pytest.mark.any_torch
@pytest.mark.slow
def test_a_saved_tensor_that_is_returned_is_not_overwritten(new_machine):
    def returns_the_product(x):
        return (product := x @ x).sin(), product.detach()

    x = torch.randn(8, 8, requires_grad=True)
    torch.compile(saves_a_product, backend="raycompile")(x).sum().backward()
    new_machine()
    sine, product = torch.compile(returns_the_product, backend="raycompile")(x)
    sine.sum().backward()
    assert_close(product, x @ x)
    assert_all_built_by_actors()
