"""A graph actor compiles the backward graph once, in a fork, for the strides that the forward graph saves."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import raycompile
from raycompile.inductor.graphs.remote import jobs

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")]

_ACTOR = """
import os, pickle, sys
from raycompile.jobs.places import Places
from raycompile.workers.handler import Setup, start_handler

def note(who):
    return lambda message: os.write(1, f"{who}:{message[0]} ".encode())

compiler = start_handler(Setup("graph", Places.here(), False, sys.argv[1]))._compiler
os.register_at_fork(after_in_parent=lambda: note("main")(["fork"]))
compiler.compile(pickle.load(sys.stdin.buffer), note("main"), note("fork"))
"""


@pytest.fixture
def count_forks(monkeypatch, tmp_path):
    """Returns a function that does the test's first job again, checks who compiled what, and counts forks."""
    made, make = [], jobs.job
    monkeypatch.setattr(jobs, "job", lambda *args: made.append(make(*args)) or made[-1])

    def count():
        assert raycompile.stats().graphs_ahead == 1
        script = [sys.executable, "-c", _ACTOR, tmp_path / "scratch"]
        notes = subprocess.check_output(script, input=pickle.dumps(made[0])).decode().split()
        counted = ("main:inductor", "fork:inductor", "fork:kernel", "main:autograd")
        assert [notes.count(it) for it in counted] == [1, 1, 1, 1]
        return notes.count("main:fork")

    return count


@pytest.mark.parametrize("changes_layout", [False, True])
def test_the_layout_of_images_is_foreseen(count_forks, changes_layout):
    frozen, x = torch.nn.Conv2d(16, 64, 3).requires_grad_(False), torch.randn(2, 16, 8, 8)
    scale = torch.ones(6, requires_grad=True)
    options = {"layout_optimization": changes_layout, "force_layout_optimization": changes_layout}
    loss = torch.compile(lambda x: (frozen(x) * scale).sum(), backend="raycompile", options=options)(x)
    assert loss.grad_fn.saved_tensors[-1].is_contiguous(memory_format=torch.channels_last) == changes_layout
    loss.backward()
    assert_close(scale.grad, frozen(x).sum((0, 1, 2)), atol=1e-3, rtol=1e-3)
    assert count_forks() == 1


def test_the_fork_is_replaced_if_lowering_pads_strides(count_forks):
    x, scale = torch.randn(4, 1025), torch.ones(1025, requires_grad=True)
    options = {"comprehensive_padding": True, "disable_padding_cpu": False}

    def ordered(x):
        return (x.cumsum(0).sin().add(x.flip(0)) * scale).sum()

    with torch._functorch.config.patch(max_dist_from_bw=0):
        loss = torch.compile(ordered, backend="raycompile", options=options)(x)
    assert any(it.stride(0) > 1025 for it in loss.grad_fn.saved_tensors)
    assert_close(torch.autograd.grad(loss, scale), torch.autograd.grad(ordered(x), scale))
    assert count_forks() == 2


def test_the_fork_is_replaced_if_inductor_makes_up_a_lowering(count_forks):
    def resized(x, scale):
        return (torch.nn.functional.interpolate(x, 3, mode="bilinear", antialias=True) * scale).sum()

    x, scale = torch.randn(2, 3, 8, 8), torch.ones(3, requires_grad=True)
    found = torch.autograd.grad(torch.compile(resized, backend="raycompile")(x, scale), scale)
    assert_close(found, torch.autograd.grad(resized(x, scale), scale))
    assert count_forks() == 2


def test_strides_that_depend_on_data_are_not_guessed(count_forks):
    def chosen(x, mask, scale):
        return (x[:, mask] * scale).sum()

    x, scale = torch.randn(4, 8), torch.ones(4, 1, requires_grad=True)
    inputs = x, x[0] > x[0].median(), scale
    found = torch.autograd.grad(torch.compile(chosen, backend="raycompile", fullgraph=True)(*inputs), scale)
    assert_close(found, torch.autograd.grad(chosen(*inputs), scale))
    assert count_forks() == 1
