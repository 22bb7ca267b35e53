"""A backward graph is sent with its forward, on a guess of the strides that the forward will save."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import raycompile
from tests.support.checks import assert_all_built_by_actors

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")]


@pytest.fixture
def count_tries(sent_graph_jobs):
    """Returns a function that says how often the backward graph was sent."""

    def count():
        assert raycompile.stats().graphs_ahead == 1
        assert_all_built_by_actors()
        return [job.build.stage for job in sent_graph_jobs].count("backward")

    return count


@pytest.mark.parametrize("changes_layout", [False, True])
def test_the_layout_of_images_is_foreseen(count_tries, changes_layout):
    frozen, x = torch.nn.Conv2d(16, 64, 3).requires_grad_(False), torch.randn(2, 16, 8, 8)
    scale = torch.ones(6, requires_grad=True)
    options = {"layout_optimization": changes_layout, "force_layout_optimization": changes_layout}
    loss = torch.compile(lambda x: (frozen(x) * scale).sum(), backend="raycompile", options=options)(x)
    assert loss.grad_fn.saved_tensors[-1].is_contiguous(memory_format=torch.channels_last) == changes_layout
    loss.backward()
    assert_close(scale.grad, frozen(x).sum((0, 1, 2)), atol=1e-3, rtol=1e-3)
    assert count_tries() == 1


def test_the_layout_of_images_after_a_cut_is_foreseen(sent_graph_jobs):
    def block():
        return nn.Sequential(nn.Conv2d(96, 96, 3, padding=1), nn.BatchNorm2d(96), nn.ReLU())

    raycompile.configure(pieces="on")
    model, options = nn.Sequential(*(block() for _ in range(5))), {"force_layout_optimization": True}
    torch.compile(model, backend="raycompile", options=options)(torch.randn(2, 96, 6, 6)).sum().backward()
    backward_jobs = [job for job in sent_graph_jobs if job.build.stage == "backward"]
    assert len(backward_jobs) == raycompile.stats().pieces_compiled > 1
    assert raycompile.stats().graphs_ahead == len(backward_jobs)
    assert_all_built_by_actors()


def test_it_is_sent_again_if_lowering_pads_strides(count_tries):
    x, scale = torch.randn(4, 1025), torch.ones(1025, requires_grad=True)
    options = {"comprehensive_padding": True, "disable_padding_cpu": False}

    def ordered(x):
        return (x.cumsum(0).sin().add(x.flip(0)) * scale).sum()

    with torch._functorch.config.patch(max_dist_from_bw=0):
        loss = torch.compile(ordered, backend="raycompile", options=options)(x)
    assert any(it.stride(0) > 1025 for it in loss.grad_fn.saved_tensors)
    assert_close(torch.autograd.grad(loss, scale), torch.autograd.grad(ordered(x), scale))
    assert count_tries() == 2


def test_strides_that_depend_on_data_are_not_guessed(count_tries):
    def chosen(x, mask, scale):
        return (x[:, mask] * scale).sum()

    x, scale = torch.randn(4, 8), torch.ones(4, 1, requires_grad=True)
    inputs = x, x[0] > x[0].median(), scale
    found = torch.autograd.grad(torch.compile(chosen, backend="raycompile", fullgraph=True)(*inputs), scale)
    assert_close(found, torch.autograd.grad(chosen(*inputs), scale))
    assert count_tries() == 1
