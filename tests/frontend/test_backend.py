"""`torch.compile` on the CPU, where kernels are C++ and really run."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch._dynamo.utils import counters as torch_counters
from torch._inductor import config
from torch.testing import assert_close

import raycompile
from tests.support import kernels
from tests.support.checks import assert_all_built_by_actors

pytestmark = pytest.mark.usefixtures("on_cluster")


def test_training_builds_the_late_backward_on_actors():
    model, x = kernels.mlp(), torch.randn(32, 64)
    expected = kernels.gradients(model, x)
    model.zero_grad()
    loss = torch.compile(model, backend="raycompile")(x).square().sum()
    after_forward = raycompile.stats().compiled_remote
    loss.backward()
    assert_close([weight.grad for weight in model.parameters()], expected, atol=1e-3, rtol=1e-3)
    assert after_forward > 0
    assert_all_built_by_actors(after_forward + 1)


@pytest.mark.slow
def test_graph_breaks_and_a_recompile_to_dynamic_shapes():
    compiled = torch.compile(kernels.with_graph_break, backend="raycompile")
    for x in (torch.randn(8, 100), torch.randn(16, 300), torch.randn(24, 500)):
        assert_close(compiled(x), kernels.with_graph_break(x))
    assert_all_built_by_actors(4)


@pytest.mark.parametrize("fails", [False, True])
def test_the_collector_runs_less_only_during_a_compile(fails):
    before, during = gc.get_threshold(), []

    def look(graph):
        during.append(gc.get_threshold())
        if fails:
            raise ArithmeticError

    model = torch.compile(kernels.mlp(), backend="raycompile", options={"post_grad_custom_post_pass": look})
    with pytest.raises(Exception, match="ArithmeticError") if fails else contextlib.nullcontext():
        model(torch.randn(32, 64)).sum().backward()
    assert [young > before[0] for young, _, _ in during] == [True] * (1 if fails else 2)
    assert gc.get_threshold() == before


@pytest.mark.slow
def test_inductors_options_take_effect():
    x = torch.randn(100)
    compiled = torch.compile(kernels.pointwise, backend="raycompile", options={"cpp.simdlen": 0})
    result, (code,) = torch._inductor.utils.run_and_get_code(compiled, x)
    assert_close(result, kernels.pointwise(x))
    assert "at::vec" not in code
    assert_all_built_by_actors()


def test_stock_is_served_only_between_enable_and_disable(empty_caches):
    x = torch.randn(100)
    torch.compile(kernels.pointwise, backend="raycompile")(x)
    raycompile.enable()
    empty_caches()
    assert_close(torch.compile(kernels.pointwise)(x), kernels.pointwise(x))
    assert_all_built_by_actors()

    raycompile.disable()
    folder = empty_caches()
    with config.patch(cpp_cache_precompile_headers=False):
        assert_close(torch.compile(kernels.pointwise)(x), kernels.pointwise(x))
    assert raycompile.stats() == raycompile.Stats()
    assert list(folder.glob("*/*.so"))


@pytest.mark.parametrize("entry", ["compile_fx", "standalone_compile"])
def test_enable_serves_direct_callers_outside_dynamo(entry, monkeypatch):
    from torch._inductor.compile_fx import compile_fx

    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    raycompile.configure(force=True)
    raycompile.enable()
    x = torch.randn(100)
    graph = torch.fx.symbolic_trace(lambda x: (torch.sin(x) * 2 + 1,))
    with config.patch(compile_threads=1):
        if entry == "compile_fx":
            compiled = compile_fx(graph, [x])
        else:
            compiled = torch._inductor.standalone_compile(graph, [x], dynamic_shapes="from_example_inputs")
    assert_close(compiled(x)[0], kernels.pointwise(x))
    assert_all_built_by_actors()


def test_a_cpp_error_is_inductors_own():
    from torch._inductor.exc import CppCompileError

    with pytest.raises(Exception, match="compile error") as raised:
        torch.compile(
            torch.relu, backend="raycompile", options={"cpp.inject_relu_bug_TESTING_ONLY": "compile_error"}
        )(torch.randn(8))
    assert isinstance(raised.value.inner_exception, CppCompileError)
    assert "error:" in raised.value.inner_exception.output
    assert raycompile.stats().retries == 0


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"options": {"max_autotun": True}}, "Unknown option 'max_autotun'.*'max_autotune'"),
        ({"options": {"max_autotune": "yes"}}, "Bad value 'yes' for option 'max_autotune'"),
        ({"options": {"raycompile.falback": False}}, "'raycompile.falback'.*'raycompile.fallback'"),
        (
            {"options": {"raycompile.on_timeout": "rase"}},
            "Bad value 'rase' for raycompile.on_timeout.*'raise'",
        ),
        ({"mode": "reduce_overhead"}, "Unknown mode 'reduce_overhead'.*'reduce-overhead'"),
    ],
)
def test_a_bad_option_is_named_with_the_nearest_valid_one(how, message):
    with pytest.raises(Exception, match=message) as raised:
        torch.compile(kernels.pointwise, backend="raycompile", **how)(torch.randn(8))
    assert isinstance(raised.value.inner_exception, raycompile.SettingError)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_of_a_compiled_module_share_its_graph(clone):
    model, x = kernels.Sine(), torch.randn(100)
    compiled = torch.compile(model, backend="raycompile", options={"raycompile.progress": False})
    torch_counters.clear()
    for _ in range(3):
        assert_close(clone(compiled)(x), model(x))
    assert torch_counters["stats"]["unique_graphs"] == 1
    assert_all_built_by_actors()


def test_compiles_that_mean_the_same_share_a_graph_and_stock_shares_none():
    x, graphs = torch.randn(100), []
    torch_counters.clear()
    for how in (
        {"backend": "raycompile", "mode": "reduce-overhead"},
        {"backend": "raycompile", "options": {"triton.cudagraphs": True}},
        {"backend": "raycompile", "options": {"triton.cudagraphs": True, "raycompile.namespace": "other"}},
        {"backend": "inductor", "mode": "reduce-overhead"},
    ):
        torch.compile(kernels.pointwise, **how)(x)
        graphs.append(torch_counters["stats"]["unique_graphs"])
    assert graphs == [1, 1, 2, 3]


@pytest.mark.slow
def test_the_options_are_those_of_the_call_whatever_becomes_of_the_dict():
    options = {"cpp.simdlen": 0, "raycompile.progress": False}
    compiled = torch.compile(kernels.pointwise, backend="raycompile", options=options)
    assert options == {"cpp.simdlen": 0, "raycompile.progress": False}
    options.clear()
    assert compiled.get_compiler_config()["cpp.simdlen"] == 0
    _, (code,) = torch._inductor.utils.run_and_get_code(compiled, torch.randn(100))
    assert "at::vec" not in code
    assert_all_built_by_actors()


@pytest.mark.slow
def test_a_compile_keeps_no_input_alive():
    x = torch.randn(100, requires_grad=True)
    compiled, is_alive = torch.compile(kernels.pointwise, backend="raycompile"), weakref.ref(x)
    compiled(x).sum().backward()
    del x
    gc.collect()
    assert is_alive() is None
