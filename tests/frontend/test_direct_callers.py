"""Inductor's other entrances under `enable()`: the calls that vLLM and SGLang make, and AOTInductor."""

import contextlib
import functools
import sys
from unittest import mock

import pytest
import torch
from torch._functorch._aot_autograd import autograd_cache
from torch._inductor import codecache, compile_fx, config
from torch._inductor.output_code import CompiledFxGraphConstantsWithGm
from torch.testing import assert_close

import raycompile
from raycompile.graph.caching import fingerprint
from tests.support import kernels, users_operators
from tests.support.checks import assert_all_built_by_actors


@pytest.fixture(autouse=True)
def _enabled(on_cluster):
    raycompile.enable()


def serve(compile_graph):
    """vLLM traces once with a dynamic batch, in a backend of its own, and uses that for any size."""
    x = torch.randn(16, 8)
    torch._dynamo.mark_dynamic(x, 0)
    compiled = torch.compile(kernels.pointwise, backend=compile_graph, fullgraph=True)
    for batch in (x, torch.randn(5, 8)):
        assert_close(compiled(batch), kernels.pointwise(batch))


def test_standalone_compile_with_a_saved_artifact_and_one_thread(new_machine, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    raycompile.configure(force=True)

    def compile_graph(graph, inputs):
        options = {"config_patches": {"compile_threads": 1}}
        artifact = torch._inductor.standalone_compile(
            graph, inputs, dynamic_shapes="from_graph", options=options
        )
        assert len(artifact._artifacts[1].aot_autograd_artifacts) == 1  # vLLM refuses any other.
        artifact.save(path=str(tmp_path / "artifact"), format="binary")
        return artifact

    serve(compile_graph)
    assert_all_built_by_actors()
    new_machine()
    serve(compile_graph)
    assert (raycompile.stats().graph_cache_hits, raycompile.stats().compiled_remote) == (2, 0)

    new_machine()
    serve(lambda *_: torch._inductor.CompiledArtifact.load(path=str(tmp_path / "artifact"), format="binary"))
    assert (raycompile.stats().compiled_remote, raycompile.stats().compiled_local) == (0, 0)


class _SeenBeforeError(BaseException):
    pass


def _compile_as_vllm(graph, _inputs, compiled, **how):
    """It looks at AOTAutograd's key through a patch, and stops if an earlier layer had the same."""
    keys, make_key = [], autograd_cache.autograd_cache_key

    def watch_key(*args, **kwargs):
        keys.append(make_key(*args, **kwargs))
        if keys[-1][0] in compiled:
            raise _SeenBeforeError
        return keys[-1]

    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    module, mode = sys.modules["torch._inductor.standalone_compile"], torch._guards.detect_fake_mode(inputs)
    with (
        torch._functorch.config.patch(autograd_cache_normalize_inputs=True),
        mock.patch.object(autograd_cache, "autograd_cache_key", watch_key),
        mock.patch.object(module, "FakeTensorMode", return_value=mode),
        contextlib.suppress(_SeenBeforeError),
    ):
        artifact = torch._inductor.standalone_compile(graph, inputs, dynamic_shapes="from_graph", **how)
        compiled[keys[-1][0]] = artifact
    return compiled[keys[-1][0]]


@pytest.mark.parametrize("aot", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_vllms_patches_leave_its_layers_equal_and_shared(new_machine, monkeypatch, aot):
    """Its layers call its own operators. With ``aot``, torch keeps no entry of Inductor's to share."""
    monkeypatch.setattr(fingerprint, "STOCK", fingerprint.STOCK - {"tests"})

    def start_server():
        new_machine()
        compiled, x, bias = {}, torch.randn(16, 8), torch.randn(8)
        torch._dynamo.mark_dynamic(x, 0)
        for layer in (
            lambda x, first: users_operators.transposed_double(x.sin() + first, 1),
            lambda x, second: users_operators.transposed_double(x.sin() + second, 1),
        ):
            backend = functools.partial(_compile_as_vllm, compiled=compiled, aot=aot)
            served = torch.compile(layer, backend=backend, fullgraph=True)
            for batch in (x, torch.randn(5, 8)):
                assert_close(served(batch, bias), layer(batch, bias))
        (artifact,) = compiled.values()
        assert artifact.serialize() if aot else artifact.is_saveable()
        return raycompile.stats()

    assert start_server().compiled_remote == 1
    stats = start_server()
    assert (stats.graph_cache_hits, stats.cache_hits) == ((0, 1) if aot else (1, 1)), stats
    assert (stats.compiled_remote, stats.compiled_local) == (0, 0)


@pytest.mark.slow
def test_sglangs_plain_compile_with_max_autotune(new_machine):
    """It compiles the model's ``forward`` for each batch size that it will capture."""
    model = kernels.mlp().eval()

    def start_server():
        new_machine()
        for x in (torch.randn(size, 64) for size in (1, 2)):
            with config.patch({"coordinate_descent_tuning": True, "triton.unique_kernel_names": True}):
                forward = torch.no_grad()(model.forward)
                served = torch.compile(forward, mode="max-autotune-no-cudagraphs", dynamic=False)
                assert_close(served(x), forward(x))
        return raycompile.stats()

    start_server()
    assert_all_built_by_actors(at_least=2)
    stats = start_server()
    assert (stats.miss_reasons, stats.compiled_remote, stats.compiled_local) == ({}, 0, 0), stats


class _NoGuards:
    guards = ()
    var_to_hint_override = {}  # noqa: RUF012

    def evaluate_guards_expression(self, *_):
        return True

    def get_pruned_guards(self, *_, **__):
        return []

    def produce_guards_expression(self, *_, **__):
        return ""


@pytest.mark.slow
def test_compile_fx_with_its_cache_patched_and_looked_up_by_key(monkeypatch, new_machine):
    """An entry that was saved without guards must never serve a plain `torch.compile`."""
    monkeypatch.setattr(fingerprint, "STOCK", fingerprint.STOCK - {"tests"})

    def compile_graph(graph, inputs):
        keys, make_key = [], codecache.compiled_fx_graph_hash
        patches = {
            "compiled_fx_graph_hash": lambda *args, **kwargs: (
                keys.append(make_key(*args, **kwargs)) or keys[-1]
            ),
            "FxGraphCache._get_shape_env": lambda: _NoGuards(),
            "FxGraphCache._check_can_cache": lambda *_, **__: None,
        }
        with contextlib.ExitStack() as stack:
            for name, patch in patches.items():
                stack.enter_context(mock.patch(f"torch._inductor.codecache.{name}", patch))
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
            compile_fx.compile_fx(
                graph, inputs, lambda *args, **kwargs: compile_fx.compile_fx_inner(*args, **kwargs)
            )
            constants = CompiledFxGraphConstantsWithGm(graph)
            loaded, _ = codecache.FxGraphCache._lookup_graph(keys[-1][0], inputs, True, None, constants)
        return lambda *inputs: loaded(list(inputs))

    serve(compile_graph)
    assert (raycompile.stats().compiled_remote, raycompile.stats().compiled_local) == (1, 0)
    new_machine()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        serve("inductor")
    assert raycompile.stats().graph_cache_hits == 0


@pytest.mark.slow
def test_aot_inductor(tmp_path):
    model, x = kernels.mlp().eval(), torch.randn(4, 64)
    with torch.no_grad(), config.patch({"aot_inductor.compile_wrapper_opt_level": "O0"}):
        package = torch._inductor.aoti_compile_and_package(
            torch.export.export(model, (x,)), package_path=str(tmp_path / "model.pt2")
        )
        assert_close(torch._inductor.aoti_load_package(package)(x), model(x))
    stats = raycompile.stats()
    assert (stats.compiled_remote, stats.compiled_local) == (2, 0)
    assert stats.fallback_reasons == {"aoti_weights_and_linking": 2}
