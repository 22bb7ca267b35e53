"""The calls that spare the first step its libraries' set-up. They are made on the CPU here."""

import functools
import threading

import pytest
import torch
from torch._inductor.graph import GraphLowering
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from raycompile.graph import library_warmup


def attend(x, weight):
    query = (x @ weight @ weight).transpose(1, 2)
    return scaled_dot_product_attention(query, query, query, dropout_p=0.5, is_causal=True)


@pytest.fixture
def calls(monkeypatch):
    def backend(graph, _inputs):
        found.extend(library_warmup.calls(graph, "cpu"))
        assert not list(library_warmup.calls(graph, "cuda"))
        return graph

    found = []
    monkeypatch.setattr(library_warmup, "_made", set())
    compiled = torch.compile(attend, backend=backend, dynamic=True)
    compiled(torch.randn(2, 5, 3, 8), torch.randn(8, 8, requires_grad=True))
    return found


@pytest.fixture
def differentiated(monkeypatch):
    """The shape of each result whose backward has run."""
    shapes, backward = [], torch.Tensor.backward
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda it, *args: (backward(it, *args), shapes.append(it.shape))
    )
    return shapes


def test_each_kind_is_called_once_and_attention_with_its_own_sizes(calls, differentiated):
    for call in calls * 2:
        call()
    assert differentiated == [(64, 64), (2, 3, 5, 8)]


def test_the_users_modes_hooks_and_random_numbers_are_left_alone(calls, differentiated):
    def block(x):
        while calls:  # As a compile does, this happens in the forward pass and not when it is recomputed.
            calls.pop()()
        return x.sin()

    x, state = torch.ones(3, requires_grad=True), torch.get_rng_state()
    with FlopCounterMode(display=False) as counter:
        output = checkpoint(block, x, use_reentrant=False)
    assert len(differentiated) == 2
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], x.cos())
    assert torch.equal(torch.get_rng_state(), state)
    assert counter.get_total_flops() == 0


def test_a_large_attention_is_left_out(calls, differentiated, monkeypatch):
    monkeypatch.setattr(library_warmup, "_MOST_ELEMENTS", 100)
    for call in calls:
        call()
    assert differentiated == [(64, 64)]


@pytest.mark.usefixtures("on_cluster")
@pytest.mark.parametrize("trains", [False, True])
def test_attention_is_called_on_a_thread_while_its_graph_is_generated(differentiated, monkeypatch, trains):
    """The CPU's own operator stands in for cuDNN's, and its `is_causal` for `compute_log_sumexp`."""
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    monkeypatch.setattr(library_warmup, "_CUDNNS_ATTENTION", operator)
    monkeypatch.setattr(library_warmup, "_made", set())
    monkeypatch.setattr("raycompile.system.machine.has_spare_cores", lambda: True)
    monkeypatch.setattr("raycompile.graph.placement.stages_to_send", lambda *_: ())
    is_generating, call, callers = threading.Event(), library_warmup._call, []

    def call_during_codegen(*args):
        callers.append(is_generating.wait(60) and threading.current_thread())
        call(*args)

    codegen = GraphLowering.codegen
    monkeypatch.setattr(GraphLowering, "codegen", lambda graph: is_generating.set() or codegen(graph))
    monkeypatch.setattr(library_warmup, "_call", call_during_codegen)
    x = torch.randn(2, 3, 5, 8, requires_grad=trains)
    attend = functools.partial(scaled_dot_product_attention, is_causal=True)
    result = torch.compile(lambda x: attend(x, x, x), backend="raycompile")(x)
    (caller,) = callers
    assert (caller is threading.current_thread(), caller.is_alive()) == (False, False)
    assert differentiated == [(2, 3, 5, 8)] * trains
    assert x.grad is None
    torch.testing.assert_close(result, attend(x, x, x))


def test_autocast_keeps_its_cast_weights(calls):
    weight = torch.randn(8, 8, requires_grad=True)
    with torch.autocast("cpu"):
        before = weight @ weight
        (thread := threading.Thread(target=calls[0])).start()
        thread.join()
        after = weight @ weight
    assert before.grad_fn.next_functions[0][0] is after.grad_fn.next_functions[0][0]
