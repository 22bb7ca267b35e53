"""The backward graph's helper. test_same_code.py shows that its code is stock's."""

import os
import signal
from types import FunctionType

import psutil
import pytest
import torch
from raycompile.inductor.graphs.backward import eligibility, hooks, snapshot
from raycompile.inductor.graphs.backward.device_facts import Gpus
from raycompile.inductor.graphs.backward.helper import BackwardHelper
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, config, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.testing import assert_close

import raycompile
from raycompile.inductor import features
from raycompile.inductor.core import context
from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.graphs import registered
from raycompile.settings import resolve
from tests.support.checks import assert_all_built_by_actors
from tests.support.cluster import eventually, named
from tests.support.kernels import saves_a_product

pytestmark = pytest.mark.usefixtures("on_cluster")


def forward(**how):
    """Returns the loss, and a function that checks the gradient."""
    x = torch.randn(8, 8, requires_grad=True)
    (expected,) = torch.autograd.grad(saves_a_product(x).sum(), x)
    loss = torch.compile(saves_a_product, backend="raycompile", **how)(x).sum()
    return loss, lambda times=1: assert_close(x.grad, times * expected, atol=1e-4, rtol=1e-4)


def users(function):
    return FunctionType(function.__code__, {"__name__": "user"}, closure=function.__closure__)


def helpers():
    return named(psutil.Process().children(), "raycompile.inductor.worker.backward")


def test_triton_code_is_made_from_the_gpus_facts_alone(fake_h100, backward_ahead, monkeypatch):
    """Autograd needs a real GPU, so this graph is only said to be a backward one."""
    assert not features.install().missing
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with mode:
        inputs = [torch.empty(600, 512, device="cuda:0", dtype=torch.bfloat16).narrow(0, 8, 512)]
        graph = make_fx(lambda x: ((x @ x).sum(0), x.cos()))(*inputs)
    extra = compile_fx.create_compiler_config_extra(graph if torch.__version__ >= "2.12" else config)
    monkeypatch.setattr(GraphLowering, "save_output_code", (modules := []).append)
    with tracing(TracingContext(mode)), torch.no_grad(), context.entered(Compilation(resolve())):
        hooks.pending_helpers.append(helper := BackwardHelper(Gpus.here()))
        helper.send(snapshot.GraphSnapshot.capture(graph, extra, {}, is_for_gpu=True).dumps(inputs))
        backward_ahead()
        compile_fx.compile_fx_backward(graph, inputs, extra)
        assert raycompile.stats().graphs_ahead == 1
        assert_all_built_by_actors(2)
        with config.patch(fx_graph_cache=False):
            compile_fx.compile_fx_backward(graph, inputs, extra)
    theirs, ours = modules
    assert "@triton.jit" in ours
    assert theirs == ours


@pytest.mark.any_torch
@pytest.mark.slow
def test_strides_that_lowering_changes_are_sent_after(backward_ahead):
    frozen, x = torch.nn.Conv2d(16, 64, 3).requires_grad_(False), torch.randn(2, 16, 8, 8)
    scale, options = torch.ones(6, requires_grad=True), {"force_layout_optimization": True}
    loss = torch.compile(lambda x: (frozen(x) * scale).sum(), backend="raycompile", options=options)(x)
    (helper,) = backward_ahead()
    eventually(lambda: helper.has_ended)
    assert loss.grad_fn.saved_tensors[-1].is_contiguous(memory_format=torch.channels_last)
    loss.backward()
    assert_close(scale.grad, frozen(x).sum((0, 1, 2)), atol=1e-3, rtol=1e-3)
    assert raycompile.stats().graphs_ahead == 1


@pytest.mark.any_torch
@pytest.mark.slow
def test_code_that_overwrites_saved_tensors_is_not_used_for_a_retained_graph(backward_ahead):
    loss, check = forward()
    (helper,) = backward_ahead()
    assert helper.key
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True)
    check(times=2)
    assert raycompile.stats().graphs_ahead == 0


@pytest.mark.any_torch
@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.slow
def test_a_lost_helper_costs_only_time(backward_ahead, monkeypatch, fault):
    def on_key(helper, key):
        vars(helper)["key"] = key
        if key is not None:
            os.kill(helpers()[0].pid, fault)

    watched = property(lambda helper: vars(helper)["key"], on_key)
    monkeypatch.setattr(BackwardHelper, "key", watched, raising=False)
    loss, check = forward()
    assert backward_ahead()[0].key
    loss.backward()
    check()
    assert raycompile.stats().graphs_ahead == 0
    assert_all_built_by_actors(2)
    eventually(lambda: not helpers())


@pytest.mark.any_torch
@pytest.mark.parametrize("how", [{"options": {"raycompile.backward_ahead": False}}, {"dynamic": True}])
@pytest.mark.slow
def test_no_helper_starts(backward_ahead, monkeypatch, how):
    monkeypatch.setattr(hooks, "BackwardHelper", (started := []).append)
    forward(**how)
    assert not started


@pytest.mark.any_torch
@pytest.mark.slow
def test_a_users_lowering_is_not_left_out(backward_ahead, monkeypatch):
    cos = torch.ops.aten.cos.default
    stock, calls = lowering.lowerings[cos], []
    monkeypatch.setitem(lowering.lowerings, cos, users(lambda x: calls.append(x) or stock(x)))
    loss, check = forward()
    assert not backward_ahead()
    eventually(lambda: not helpers())
    loss.backward()
    check()
    assert calls


def test_convolutions_and_custom_operators_stay_here():
    aten = torch.ops.aten
    assert eligibility.is_standard(aten.mm.default)
    others = (
        aten.convolution.default,
        aten.convolution_backward.default,
        torch.ops._c10d_functional.all_reduce.default,
    )
    assert not any(map(eligibility.is_standard, others))


@pytest.mark.parametrize(
    ("cpu", "memory", "ranks", "expected"),
    [
        ("max", "max", 8, True),
        ("max", "max", 9, False),
        ("200000", "max", 1, False),
        ("400000", 4e9, 1, True),
        ("max", 3e9, 1, False),
    ],
)
def test_a_helper_needs_room(tmp_path, monkeypatch, cpu, memory, ranks, expected):
    (tmp_path / "cpu.max").write_text(f"{cpu} 100000\n")
    (tmp_path / "memory.max").write_text(f"{memory}\n".replace(".0", ""))
    (tmp_path / "memory.stat").write_text("anon 2000000000\nfile 900000000\nshmem 100000000\n")
    monkeypatch.setattr("raycompile.system.machine.CGROUP", tmp_path)
    monkeypatch.setattr("raycompile.system.machine.PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(32))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert eligibility.has_room() == expected


def test_changes_to_inductor_are_found(backward_ahead, monkeypatch):
    assert registered.find() == []
    monkeypatch.setattr(Scheduler, "can_fuse", patch := users(lambda *args: False))
    assert [addition.code for addition in registered.find()] == [patch]
