"""What the driver does while it waits for graph actors."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import raycompile
from raycompile.graph import dispatch, idle_setup, library_warmup
from raycompile.settings import resolve
from tests.support import kernels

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


@pytest.mark.slow
@pytest.mark.usefixtures("on_cluster", "every_graph_is_sent")
def test_the_wait_is_filled_with_what_the_first_step_would_do(monkeypatch):
    done = []
    monkeypatch.setattr(library_warmup, "calls", lambda graph: [lambda: done.append("libraries")])
    monkeypatch.setattr(idle_setup, "_steps", [(0, lambda: done.append("set-up")), (1e9, print)])
    torch.compile(kernels.pointwise, backend="raycompile")(torch.randn(8))
    assert (done, len(idle_setup._steps)) == (["libraries", "set-up"], 1)
    assert raycompile.stats().graphs_remote == 1
