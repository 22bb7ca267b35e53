"""What the driver does while it waits for graph actors."""

from types import SimpleNamespace

import pytest
import torch

import raycompile
from raycompile.inductor.graphs.remote import dispatch, idle_setup, library_warmup
from raycompile.inductor.graphs.remote.remote_graph import Stage
from tests.support import kernels

pytestmark = pytest.mark.any_torch

_STEPS = list(idle_setup._steps)  # A compile uses them up.


@pytest.mark.parametrize(
    ("running", "queued", "waited_s", "takes_back"),
    [
        ([], [30], 0, True),
        ([], [1, 1, 4], 1.5, False),
        ([], [1, 1, 4], 2.5, True),
        ([], [30, 30], 6, True),
        ([2, 9], [3], 60, False),
        ([4], [1, 1], 1.5, False),
        ([4], [1, 1], 2.5, True),
        ([8, 9], [3], 6, True),
        ([1, 9], [1, 1, 1], 6, True),
    ],
)
def test_a_piece_is_taken_back_unless_actors_would_be_sooner(
    monkeypatch, running, queued, waited_s, takes_back
):
    promoted, clock = [], SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr(dispatch, "time", clock)
    sender = dispatch.Dispatch(SimpleNamespace(builds=SimpleNamespace(promote=promoted.extend)), [])
    sender._graphs = [
        SimpleNamespace(stage=Stage.SENT, estimated_s=seconds, is_started=is_started, build=seconds)
        for is_started, sizes in ((True, running), (False, queued))
        for seconds in sizes
    ]
    sender._has_news.set()
    sender._await()
    clock.monotonic = lambda: 100.0 + waited_s
    sender._await()
    assert set(promoted) == ({min(queued)} if takes_back else set())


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
