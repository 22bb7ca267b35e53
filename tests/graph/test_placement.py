"""Which stages of a small graph go to graph actors."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

import raycompile
from raycompile.compilation.compilation import Compilation
from raycompile.graph import placement
from raycompile.settings import resolve
from raycompile.system import program
from tests.support import kernels
from tests.support.cluster import eventually


@pytest.mark.usefixtures("empty_caches")
def test_a_small_graph_has_only_its_backward_sent_to_ready_actors(new_cluster, monkeypatch, sent_graph_jobs):
    cluster = new_cluster(cpus=4)
    raycompile.configure(address=cluster.address, fallback=False, worker_wait_s=120)
    with monkeypatch.context() as patch:
        patch.setattr(placement, "LEAST_S_IF_ASKED_FOR", 0)
        torch.compile(kernels.pointwise, backend="raycompile")(torch.randn(8))
    raycompile.configure(fallback=None, worker_wait_s=None)
    eventually(lambda: placement.has_actors(Compilation(resolve())))
    sent_graph_jobs.clear()
    monkeypatch.setattr(placement, "takes_a_job_back", lambda *_: False)  # A loaded machine's actor is slow.

    x = torch.randn(8, requires_grad=True)
    y = torch.compile(lambda x: x.sin() * 3, backend="raycompile")(x)
    torch.testing.assert_close((y, *torch.autograd.grad(y.sum(), x)), (3 * x.sin(), 3 * x.cos()))
    assert [job.build.stage for job in sent_graph_jobs] == ["backward"]
    assert (raycompile.stats().graphs_remote, raycompile.stats().graphs_ahead) == (1, 1)


@pytest.mark.any_torch
@pytest.mark.parametrize(
    ("has_head_start", "device", "trains", "stages"),
    [
        (True, "cuda", True, ("backward",)),
        (False, "cuda", True, ()),
        (True, "cpu", True, ()),
        (True, "cuda", False, ()),
    ],
)
def test_a_head_starts_actors_count_before_this_process_sees_them(
    monkeypatch, tmp_path, has_head_start, device, trains, stages
):
    monkeypatch.setattr(program, "name", lambda: str(tmp_path))
    listeners = []
    if has_head_start:
        program.head_start().start_if_first(lambda listener: listeners.append(os.dup(listener)))
    x = FakeTensor(
        FakeTensorMode(), torch.empty(8, device="meta", requires_grad=trains), torch.device(device, 0)
    )
    request = SimpleNamespace(inputs=[x], estimated_s=0.1)
    try:
        assert placement.stages_to_send(Compilation(resolve()), [request]) == stages
    finally:
        for listener in listeners:
            os.close(listener)
