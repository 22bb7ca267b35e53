"""What the driver does while it waits for graph actors."""

import functools
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import raycompile
from raycompile.graph import dispatch, idle_setup, piece
from raycompile.graph.remote.sent_job import SentJob
from raycompile.settings import resolve
from tests.support import kernels
from tests.support.pieces import Stack, residual, without_codegen

pytestmark = pytest.mark.any_torch

_STEPS = list(idle_setup._steps)  # A compile uses them up.


@pytest.mark.parametrize(
    ("running", "queued", "taken"),
    [
        ([], [("forward", 30)], 30),
        ([], [("forward", 1), ("trace", 4), ("trace", 3)], 3),
        ([], [("backward", 1), ("forward", 2)], 2),
        ([], [("backward", 1)], None),
        ([("forward", 9)], [("forward", 1)] * 3, None),
        ([("forward", 9)], [("forward", 1)] * 4, 1),
    ],
)
def test_the_smallest_job_that_is_needed_is_taken_back_unless_actors_would_be_sooner(running, queued, taken):
    promoted = []

    stages = []
    for (name, seconds), is_started in [*((it, True) for it in running), *((it, False) for it in queued)]:
        job = mock.Mock(
            result=None, is_started=is_started, promote=functools.partial(promoted.append, seconds)
        )
        stages.append(SimpleNamespace(name=name, job=job, code=None, estimated_s=seconds))
    sender = dispatch.Dispatch(
        SimpleNamespace(compilation=SimpleNamespace(settings=resolve())), may_send=True, early_jobs=None
    )
    sender._pieces = {0: SimpleNamespace(open_stages=stages)}
    sender.hurry([])
    assert promoted == ([taken] if taken else [])


@pytest.mark.parametrize("is_enabled", [True, False])
def test_garbage_is_collected_once_unless_the_user_collects_it(monkeypatch, is_enabled):
    collected = []
    monkeypatch.setattr(idle_setup, "_steps", [it for it in _STEPS if it[0] < 10])
    monkeypatch.setattr(
        idle_setup, "gc", SimpleNamespace(isenabled=lambda: is_enabled, collect=lambda: collected.append(1))
    )
    while idle_setup.do_next(10):
        pass
    assert len(collected) == is_enabled


def test_set_up_on_another_thread_leaves_cuda_graphs_usable_on_this_one():
    """Autograd's thread waits for graph actors too."""
    script = """
import threading
from raycompile.graph import idle_setup
(thread := threading.Thread(target=lambda: [*iter(lambda: idle_setup.do_next(0), False)])).start()
thread.join()
from torch._inductor import cudagraph_trees
assert cudagraph_trees.get_manager(0, create_if_none_exists=False) is None
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.slow
@pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")
def test_the_wait_is_filled_with_what_the_first_step_would_do(monkeypatch):
    done = []
    monkeypatch.setattr(idle_setup, "_steps", [(0, lambda: done.append("set-up")), (1e9, print)])
    torch.compile(kernels.pointwise, backend="raycompile")(torch.randn(8))
    assert (done, len(idle_setup._steps)) == (["set-up"], 1)
    assert raycompile.stats().graphs_remote == 1


@pytest.mark.usefixtures("traced_only")
def test_a_piece_that_sorts_is_traced_before_larger_ones(monkeypatch):
    def layer(stack, index, x):
        x = x.argsort().float() if index == 0 else x
        for _ in range(4):
            x = residual(stack, index, x)
        return x

    sorts, trace = [], piece.trace
    monkeypatch.setattr(piece, "trace", lambda it, *rest: sorts.append("sort" in it.code) or trace(it, *rest))
    without_codegen(Stack(layer))(torch.randn(4, 8))
    assert sorts == [True] + [False] * max(1, len(sorts) - 1)


@pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")
def test_a_late_backward_graphs_kernels_start_during_the_next_compile(monkeypatch):
    late, follow = [], SentJob.follow

    def overlook_the_backward(job, starts_kernels):
        if job.job.build.stage == "backward":
            late.append(job)
        else:
            follow(job, starts_kernels)

    x = torch.randn(8, requires_grad=True)
    with monkeypatch.context() as patch:
        patch.setattr(SentJob, "follow", overlook_the_backward)
        y = torch.compile(lambda x: x.sin() * 3, backend="raycompile")(x)
    late[0].build.result(120)
    late[0]._wake()
    assert late[0]._kernel_work == []
    torch.compile(kernels.pointwise, backend="raycompile")(y.detach())
    assert len(late[0]._kernel_work) == 1
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 3 * x.cos())
    assert (raycompile.stats().graphs_ahead, raycompile.stats().fallback_reasons) == (1, {})
