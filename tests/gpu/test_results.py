"""Binaries from actors load and give eager's results."""

import pytest
import torch
from torch._dynamo.utils import counters as torch_counters
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import raycompile
from tests.support import kernels
from tests.support.checks import assert_all_built_by_actors
from tests.support.gpu_libraries import cutlass_options

pytestmark = pytest.mark.usefixtures("on_cluster")


def randn(*shape, **how):
    return torch.randn(*shape, device="cuda", **how)


@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune"])
def test_training_in_each_mode(mode):
    model, x = kernels.mlp("cuda"), randn(32, 64)
    expected = kernels.gradients(model, x)
    compiled = torch.compile(model, backend="raycompile", mode=mode)
    for _ in range(4):
        assert_close(kernels.gradients(compiled, x), expected, atol=1e-3, rtol=1e-3)
    assert_all_built_by_actors()


def test_cuda_graphs_are_recorded_and_reset():
    from torch._inductor.cudagraph_trees import get_manager

    compiled, x = torch.compile(kernels.pointwise, backend="raycompile", mode="reduce-overhead"), randn(1000)
    for _ in range(3):
        assert_close(compiled(x), kernels.pointwise(x))
    assert list(get_manager(0, create_if_none_exists=False).get_roots())
    torch.compiler.reset()
    assert get_manager(0, create_if_none_exists=False) is None
    assert_all_built_by_actors()


def test_dynamic_shapes_and_graph_breaks():
    compiled = torch.compile(kernels.with_graph_break, backend="raycompile")
    for x in (randn(8, 100), randn(16, 300), randn(24, 5000)):
        assert_close(compiled(x), kernels.with_graph_break(x))
    assert_all_built_by_actors(4)


def test_a_users_kernel():
    from tests.support.user_kernels import double_and_add

    x, y = randn(3000), randn(3000)
    assert_close(torch.compile(double_and_add, backend="raycompile", fullgraph=True)(x, y), 2 * x + y)
    assert_all_built_by_actors(2)


def test_a_triton_template_runs():
    a, b = randn(256, 512, dtype=torch.float16), randn(512, 128, dtype=torch.float16)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    compiled = torch.compile(kernels.matmul_relu, backend="raycompile", options=options)
    assert_close(compiled(a, b), kernels.matmul_relu(a, b), atol=5e-2, rtol=1e-2)
    assert_all_built_by_actors(5)


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (randn(2, 4, 256, 64, dtype=torch.float16) for _ in range(3))
    result = torch.compile(flex_attention, backend="raycompile")(q, k, v)
    assert_close(result, torch.nn.functional.scaled_dot_product_attention(q, k, v), atol=5e-3, rtol=1e-2)
    assert_all_built_by_actors(graphs_may_stay_for=["graph_cannot_be_sent"])


def test_saved_artifacts_carry_statically_launched_kernels(empty_caches):
    from torch.compiler._cache import CacheArtifactManager

    CacheArtifactManager.clear()
    x, y = randn(64, 512), randn(4096)
    torch.compile(kernels.two_kernels, backend="raycompile")(x, y)
    assert_all_built_by_actors(2)
    artifacts, _ = torch.compiler.save_cache_artifacts()

    empty_caches(on_the_cluster_too=False)
    torch_counters.clear()
    torch.compiler.load_cache_artifacts(artifacts)
    assert_close(torch.compile(kernels.two_kernels, backend="raycompile")(x, y), kernels.two_kernels(x, y))
    assert torch_counters["inductor"]["fxgraph_cache_hit"] == 1
    assert torch_counters["inductor"]["triton_bundler_load_static_autotuner"] == 2
    stats = raycompile.stats()
    assert (stats.compiled_remote, stats.compiled_local) == (0, 0)


@pytest.mark.timeout(900)  # nvcc takes minutes, for the candidates and then for the winner.
def test_a_gemm_from_cutlass(tmp_path, monkeypatch):
    a, b = randn(512, 512, dtype=torch.float16), randn(512, 512, dtype=torch.float16)
    compiled = torch.compile(torch.mm, backend="raycompile", options=cutlass_options(tmp_path, monkeypatch))
    result, (code,) = run_and_get_code(compiled, a, b)
    assert "async_compile.cuda(" in code
    assert_close(result, a @ b, atol=1e-1, rtol=1e-2)
    stats = raycompile.stats()
    assert stats.compiled_local == 0
    assert sum(name.startswith("cuda_") for name, _ in stats.slowest) >= 2
