"""What autograd can see of a linked graph is what it sees of a whole one. No code is generated."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import raycompile
from tests.support import stacks
from tests.support.pieces import Stack, assert_matches_eager, counts, residual, without_codegen

pytestmark = pytest.mark.usefixtures("traced_only")


def compiled_nodes(tensor):
    found, left = set(), [tensor.grad_fn]
    while left:
        if (node := left.pop()) is not None and node not in found:
            found.add(node)
            left += (it for it, _ in node.next_functions)
    return sum("CompiledFunction" in it.name() for it in found)


def arrivals(model):
    """The numbers of its weights, as their gradients arrive."""
    order = []
    for number, weight in enumerate(model.parameters()):
        weight.register_post_accumulate_grad_hook(lambda _, number=number: order.append(number))
    return order


class TwoHeads(Stack):
    def __init__(self):
        super().__init__(residual)
        self.pooler = nn.Linear(8, 8)

    def forward(self, x):
        return (x := super().forward(x)), self.pooler(x[0])


def test_it_is_one_node_whose_gradients_arrive_as_the_whole_graphs_do():
    def step(pieces):
        torch.manual_seed(0)
        order = arrivals(model := TwoHeads())
        used, _unused = without_codegen(model, pieces)(torch.randn(4, 8))
        used.sum().backward()
        return compiled_nodes(used), order, [weight.grad for weight in model.parameters()]

    whole, linked = step("off"), step("on")
    assert counts()[1] >= 2
    assert_close(linked, whole)
    assert (linked[0], linked[2][-1].count_nonzero()) == (1, 0)


def test_a_path_that_gets_no_gradient_is_not_differentiated():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda _, x, scale: x * (1 + scale))
        backward = staticmethod(lambda _, gradient: (gradient, None))

    class Model(Stack):
        def forward(self, x):
            return super().forward(x, self.zeros.square().mean().sqrt())

    model = Model(lambda stack, index, x, scale: StraightThrough.apply(residual(stack, index, x), scale))
    model.zeros = nn.Parameter(torch.zeros(8))
    without_codegen(model)(torch.randn(4, 8)).sum().backward()
    assert model.zeros.grad is None


def test_a_view_that_is_taken_without_gradients_passes_none():
    class Model(Stack):
        def forward(self, x):
            with torch.no_grad():
                rows = self.table[:4]
            return super().forward(x, rows)

    model = Model(lambda stack, index, x, rows: residual(stack, index, x) + rows)
    model.table = nn.Parameter(torch.randn(9, 8))
    assert_matches_eager(model, without_codegen, [torch.randn(4, 8)])
    assert counts()[1] >= 2


def test_layers_read_the_statistics_that_a_later_batch_norm_updates():
    """Their gradients are of the values that they read. Eager's are of the updated ones, unless it copies."""

    class Model(Stack):
        def forward(self, x):
            return self.norm(super().forward(x))

    def step(compile_, read):
        torch.manual_seed(0)
        model = Model(lambda stack, index, x: residual(stack, index, x) * read(stack.norm.running_var))
        model.norm = nn.BatchNorm1d(8)
        compile_(model)(torch.randn(4, 8)).sin().sum().backward()
        return [weight.grad for weight in model.parameters()], list(model.buffers())

    assert_close(step(without_codegen, lambda it: it), step(lambda it: it, torch.clone), atol=1e-5, rtol=1e-4)
    assert counts()[1] >= 2


def test_a_replay_in_another_grad_mode_draws_the_same_masks():
    def layer(stack, index, x):
        dropped = nn.functional.dropout(x @ stack.weights[index], 0.5)
        return x + dropped * torch.poisson(torch.ones_like(x.detach()))

    compiled, seen = without_codegen(Stack(layer)), []

    def call(x):
        seen.append((y := compiled(x)).detach().clone())
        return y

    checkpoint(call, torch.randn(4, 8, requires_grad=True), use_reentrant=True).sum().backward()
    assert_close(*seen)
    assert counts()[1] >= 4


def test_two_losses_may_come_in_either_order():
    class Model(Stack):
        def forward(self, x):
            return (hidden := super().forward(x)), self.first(hidden).tanh()

    compiled = without_codegen(model := Model(residual))
    x = torch.randn(4, 8)
    expected = torch.autograd.grad(sum(model(x)).sum(), list(model.parameters()))
    for order in (1, -1):
        model.zero_grad()
        first, second = compiled(x)[::order]
        first.sum().backward(retain_graph=True)
        second.sum().backward()
        assert_close(tuple(weight.grad for weight in model.parameters()), expected)
    assert counts()[1] >= 2


def test_hooks_get_every_saved_tensor_and_a_shared_one_once():
    model = Stack(lambda stack, index, x, mask: residual(stack, index, x) * mask)
    x, mask, packed = torch.randn(4, 8), torch.rand(4, 8), []
    expected = torch.autograd.grad(model(x, mask).sum(), list(model.parameters()))
    with torch.autograd.graph.saved_tensors_hooks(lambda it: packed.append(it) or -it, torch.neg):
        loss = without_codegen(model)(x, mask).sum()
    assert sum(it.data_ptr() == mask.data_ptr() for it in packed) == 1
    for tensor in (it for it in packed if it.shape == x.shape):
        tensor.data.zero_()  # Only the hook's copies are left.
    assert_close(torch.autograd.grad(loss, list(model.parameters())), expected)
    assert counts()[1] >= 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", [torch.clone, lambda it: TwoTensor(it, it + 1)], ids=["plain", "subclass"])
def test_compiled_autograd_takes_it_in(kind, dynamic):
    x, graphs = kind(torch.randn(4, 8)), []
    reference = copy.deepcopy(model := Stack(residual))
    reference(x).sum().backward()
    loss = without_codegen(model, dynamic=dynamic)(x).sum()
    compile_ = functools.partial(torch.compile, backend="eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(lambda graph: graphs.append(graph) or compile_(graph)):
        loss.backward()
    for found, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(getattr(found.grad, "b", found.grad), getattr(expected.grad, "b", expected.grad))
    assert (len(graphs), graphs[0].code.count("tanh") + graphs[0].code.count("aten.mm") >= 8) == (1, True)


def test_compiled_autograd_takes_in_a_relu_that_ends_a_piece():
    model = nn.Sequential(*(nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()) for _ in range(3)))
    (reference := copy.deepcopy(model))(x := torch.randn(2, 8, 6, 6)).sum().backward()
    loss = without_codegen(model)(x).sum()
    with torch._dynamo.compiled_autograd._enable(functools.partial(torch.compile, backend="eager")):
        loss.backward()
    assert_close(
        *([weight.grad for weight in it.parameters()] for it in (model, reference)), atol=1e-4, rtol=1e-4
    )
    assert sum(counts()) >= 3


@pytest.mark.parametrize("pieces", ["on", "off"])
def test_the_first_batch_is_not_kept(pieces):
    compiled, x = without_codegen(Stack(residual), pieces), torch.randn(4, 8)
    compiled(x).sum().backward()
    first, x = weakref.ref(x), torch.randn(4, 8)
    compiled(x).sum().backward()
    gc.collect()
    assert first() is None


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize(("bucket_mb", "nodes"), [(25, [2]), (0.02, [3, 4, 5])])
def test_under_ddp_each_bucket_is_a_node_and_the_pieces_are_shared(bucket_mb, nodes):
    reference = copy.deepcopy(model := Stack(residual, depth=6, width=64))
    compiled = without_codegen(
        nn.parallel.DistributedDataParallel(model, bucket_cap_mb=bucket_mb), fullgraph=False
    )
    for _ in range(2):
        (output := compiled(x := torch.randn(4, 64))).sum().backward()
        reference(x).sum().backward()
    assert compiled_nodes(output) in nodes
    assert counts() == (3, 5)
    assert_close(*([weight.grad for weight in it.parameters()] for it in (model, reference)))


@pytest.mark.usefixtures("one_rank")
def test_under_ddp_a_graph_that_stays_whole_is_split_as_stock_does():
    model = nn.parallel.DistributedDataParallel(Stack(residual, depth=6, width=64), bucket_cap_mb=0.02)
    output = without_codegen(model, "off", fullgraph=False)(torch.randn(4, 64))
    assert compiled_nodes(output) == sum(raycompile.stats().whole_reasons.values()) > 2


def test_generated_stacks_show_no_cut():
    outcomes = [outcome for _, outcome in stacks.compare_all(range(24), generates_code=False)]
    assert [it for it in outcomes if it.startswith("FAILED")] == []
    assert outcomes.count("cut") >= 8
