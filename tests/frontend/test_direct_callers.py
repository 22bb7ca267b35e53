"""Inductor's other entrances under `enable()`: the calls that vLLM and SGLang make, and AOTInductor."""

import contextlib
from unittest import mock

import pytest
import torch
from torch._inductor import codecache, compile_fx, config
from torch._inductor.output_code import CompiledFxGraphConstantsWithGm
from torch.testing import assert_close

import raycompile
from tests.support import kernels
from tests.support.checks import assert_all_built_by_actors


@pytest.fixture(autouse=True)
def _enabled(on_cluster):
    raycompile.enable()


def serve(compile_graph):
    """Both servers trace once with a dynamic batch, in a backend of their own, and use that for any size."""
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
    from raycompile.graph.caching import fingerprint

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
