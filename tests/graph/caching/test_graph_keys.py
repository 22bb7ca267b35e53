"""A job is changed in a way that torch's own keys miss, and starts again on a new machine."""

import functools
from pathlib import Path

import pytest
import torch
from torch._dynamo.debug_utils import generate_env_vars_string
from torch._inductor import decomposition, lowering
from torch._inductor.fx_passes import post_grad
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.testing import assert_close

import raycompile
from raycompile.compilation.store_client import StoreClient
from raycompile.graph.caching import keys, registered
from tests.support.kernels import saves_a_product
from tests.support.ranks import as_rank
from tests.support.users import module

pytestmark = pytest.mark.usefixtures("on_cluster")

aten = torch.ops.aten


@pytest.fixture
def new_machine(empty_caches, monkeypatch):
    """Graph entries stay in this process, which spares each new machine a new connection to the cluster."""
    entries = {}
    monkeypatch.setattr(StoreClient, "fetch", lambda _, kind, key: entries.get((kind, key)))
    monkeypatch.setattr(
        StoreClient, "put", lambda _, kind, key, value, **how: entries.update({(kind, key): value})
    )

    def start():
        empty_caches(on_the_cluster_too=False)
        torch._dynamo.utils.counters.clear()

    return start


def compiled(function, **options):
    return torch.compile(function, backend="raycompile", options=options)


def hits():
    return raycompile.stats().graph_cache_hits


OPERATOR = """
    import torch

    @torch.library.custom_op("user::scaled", mutates_args=())
    def scaled(x: torch.Tensor) -> torch.Tensor:
        return (x * 5).to(DTYPE)

    scaled.register_fake(lambda x: torch.empty_like(x, dtype=DTYPE))
    scaled.register_autograd(lambda context, gradient: gradient * SLOPE)
"""


def test_an_operators_gradient(new_machine):
    found = []
    for slope in (4, 5, 5):
        new_machine()
        scaled, x = (
            module(OPERATOR, SLOPE=slope, DTYPE=torch.float32).scaled,
            torch.ones(8, requires_grad=True),
        )
        compiled(scaled)(x).sum().backward()
        found.append((x.grad[0].item(), hits()))
    # It is traced each time. The forward graph stays the same, and the backward graph does in the end.
    assert found == [(4, 0), (5, 1), (5, 2)]
    assert raycompile.stats().fallback_reasons == {"graph_traces_user_code": 1}


@pytest.mark.slow
def test_an_operators_fake(new_machine):
    for dtype in (torch.float32, torch.int32):
        new_machine()
        scaled = module(OPERATOR, SLOPE=1, DTYPE=dtype).scaled
        result = compiled(lambda x, scaled=scaled: scaled(x).double())(torch.ones(8))
        assert result.tolist() == [5] * 8


def test_a_composite_operator(new_machine):
    for scale in (4, 5):
        new_machine()
        with torch.library._scoped_library("user", "FRAGMENT") as library:
            library.define("composite(Tensor x) -> Tensor")
            library.impl("composite", lambda x, scale=scale: x * scale, "CompositeImplicitAutograd")
            assert compiled(lambda x: torch.ops.user.composite(x))(torch.ones(8))[0] == scale


def test_a_replaced_kernel_of_aten(new_machine):
    compiled(torch.sin)(x := torch.ones(8))
    new_machine()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("sin", lambda x: x * 4, "Autograd")
        compiled(torch.sin)(x)
    assert (hits(), raycompile.stats().fallback_reasons) == (0, {"graph_traces_user_code": 1})


def test_a_tensor_subclass_is_traced_each_time(new_machine):
    source = """
        import torch
        from torch.utils._pytree import tree_map_only

        class Scaled(torch.Tensor):
            __torch_function__ = torch._C._disabled_torch_function_impl

            def __new__(cls, inner):
                self = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
                self.inner = inner
                return self

            def __tensor_flatten__(self):
                return ["inner"], None

            @staticmethod
            def __tensor_unflatten__(parts, *_):
                return Scaled(parts["inner"])

            @classmethod
            def __torch_dispatch__(cls, operator, types, args, kwargs=None):
                result = operator(*tree_map_only(cls, lambda it: it.inner, args), **kwargs or {})
                return cls(result * SCALE if operator is torch.ops.aten.neg.default else result)
    """
    for scale in (4, 5):
        new_machine()
        assert compiled(torch.neg)(module(source, SCALE=scale).Scaled(torch.ones(8))).inner[0] == -scale


def a_lowering(patch, scale):
    source = "def lower(x): return lowerings[aten.mul.Tensor](x, SCALE)"
    user = module(source, SCALE=scale, lowerings=lowering.lowerings, aten=aten)
    patch.setitem(lowering.lowerings, aten.cos.default, None)
    lowering.register_lowering(aten.cos.default)(user.lower)


def a_decomposition(patch, scale):
    patch.setitem(decomposition.decompositions, aten.cos.default, module(f"f = lambda x: x * {scale}").f)
    fresh = functools.cache(decomposition.fast_random_decomps.__wrapped__)
    patch.setattr(decomposition, "fast_random_decomps", fresh)


def a_pattern(patch, scale):
    source = """
        import torch
        from torch._inductor import pattern_matcher

        def search(x):
            return x.cos()

        def replace(x):
            return x * SCALE

        pattern_matcher.register_replacement(search, replace, [torch.ones(2)], pattern_matcher.fwd_only, PASS)
    """
    passes = [*post_grad.pass_patterns, post_grad.PatternMatcherPass()]
    patch.setattr(post_grad, "pass_patterns", passes)
    module(source, SCALE=scale, PASS=passes[-1])


def a_pass_whose_uuid_stays(patch, scale):
    source = """
        import torch
        from torch._inductor.custom_graph_pass import CustomGraphPass

        class Pass(CustomGraphPass):
            def __call__(self, graph):
                for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
                    node.target, node.args = torch.ops.aten.mul.Tensor, (node.args[0], SCALE)

            def uuid(self):
                return "1"
    """
    return {"post_grad_custom_post_pass": module(source, SCALE=scale).Pass()}


def a_patch_of_codegen(patch, scale):
    cos = module(f"f = lambda x: f'{{x}} * decltype({{x}})({scale})'").f
    for overrides in ("CppOverrides", "CppVecOverrides"):
        patch.setattr(f"torch._inductor.codegen.cpp.{overrides}.cos", staticmethod(cos))


@pytest.mark.parametrize(
    "register", [a_lowering, a_decomposition, a_pattern, a_pass_whose_uuid_stays, a_patch_of_codegen]
)
def test_code_that_was_added_to_the_compiler(new_machine, register):
    """It turns the cosine into a product."""
    found = []
    for scale in (4, 5, 4):
        new_machine()
        with pytest.MonkeyPatch.context() as patch:
            options = register(patch, scale) or {}
            found.append((compiled(torch.cos, **options)(torch.ones(8))[0].item(), bool(hits())))
    assert found[:2] == [(4, False), (5, False)]
    assert found[2] == (4, True)
    assert raycompile.stats().fallback_reasons == {}


@pytest.mark.slow
def test_the_lowering_of_a_users_operator_concerns_only_graphs_that_have_it(new_machine, monkeypatch):
    scaled, x = module(OPERATOR, SLOPE=1, DTYPE=torch.float32).scaled, torch.ones(8)
    for scale in (4, 5):
        new_machine()
        user = module("def f(x): return mul(x, SCALE)", SCALE=scale, mul=lowering.mul)
        monkeypatch.setitem(lowering.lowerings, torch.ops.user.scaled.default, user.f)
        assert (compiled(scaled)(x)[0], hits()) == (scale, 0)
        compiled(torch.sin)(x)
    assert hits() == 2


def test_code_that_no_key_can_cover_is_compiled_each_time_and_counted(new_machine, monkeypatch):
    source = "import os\ndef f(x): return mul(x, int(os.environ['SCALE']))"
    monkeypatch.setitem(lowering.lowerings, aten.cos.default, module(source, mul=lowering.mul).f)
    for scale in (4, 5):
        new_machine()
        monkeypatch.setenv("SCALE", str(scale))
        assert compiled(torch.cos)(torch.ones(8))[0] == scale
    assert raycompile.stats().fallback_reasons == {"graph_key_unknown": 2}


def test_a_fallback_in_the_place_of_a_lowering(new_machine, monkeypatch):
    """Users work around a bug in a lowering this way."""
    compiled(torch.cos)(x := torch.ones(8))
    new_machine()
    monkeypatch.setitem(
        lowering.lowerings, aten.cos.default, lowering.fallback_handler(aten.cos.default, False)
    )
    _, (code,) = torch._inductor.utils.run_and_get_code(compiled(torch.cos), x)
    assert "torch.ops.aten.cos.default(" in code


def test_each_rank_keeps_its_own_part_of_a_dtensor_and_shares_equal_kernels(new_machine):
    from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard

    def own_half(whole):
        return (whole * 10).redistribute(placements=[Shard(0)]).to_local()

    def run(rank, function):
        new_machine()
        with as_rank(rank):
            whole = DTensor.from_local(torch.arange(4.0), DeviceMesh("cpu", [0, 1]), [Replicate()])
            return compiled(function)(whole).tolist(), hits()

    halves, counts = zip(*(run(rank, own_half) for rank in (0, 1, 0, 1)), strict=True)
    assert halves == ([0, 10], [20, 30]) * 2
    assert [bool(count) for count in counts] == [False, False, True, True]
    for rank in (0, 1):
        run(rank, lambda whole: (whole + 1).to_local())
        assert raycompile.stats().compiled_remote == 1 - rank


def test_ranks_share_a_graph_without_dtensors_whole(new_machine):
    for rank in (0, 1):
        new_machine()
        with as_rank(rank):
            compiled(torch.sin)(torch.ones(8))
    assert hits() == 2


@pytest.mark.slow
def test_a_collective_in_a_group_of_another_size(new_machine):
    def summed(x):
        collectives = torch.ops._c10d_functional
        return collectives.wait_tensor(collectives.all_reduce(x, "sum", "0"))

    found = []
    for rank, ranks in ((0, 2), (0, 4), (1, 4)):
        new_machine()
        with as_rank(rank, ranks):
            compiled(summed)(torch.ones(8))
        found.append(hits())
    assert found == [0, 0, 1]


def test_flushing_denormals(new_machine):
    def add_a_denormal(x):
        return x + torch.full((8,), 1e-30) * 1e-10

    x = torch.zeros(8)
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush denormals")
    try:
        assert compiled(add_a_denormal)(x)[0] == 0
    finally:
        torch.set_flush_denormal(False)
    new_machine()
    assert_close(compiled(add_a_denormal)(x), add_a_denormal(x), atol=0, rtol=1e-3)
    assert hits() == 0


@pytest.mark.slow
def test_the_contexts_that_a_function_is_traced_in(new_machine):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    x = torch.randn(1, 1, 8, 8)
    for dtype in (torch.bfloat16, torch.float16):
        new_machine()
        with torch.autocast("cpu", dtype):
            assert compiled(attend)(x).dtype == dtype
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        new_machine()
        with sdpa_kernel(backend):
            compiled(attend)(x)
        assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 0


def test_stock_torch_has_no_added_code():
    """Whatever is found here is in the key of every graph, and may keep all of them out of the store."""
    compiled(torch.sin)(torch.ones(8, requires_grad=True)).sum().backward()
    assert (registered.find(), registered.in_options(), registered.replaced_kernels()) == ([], [], [])


def restart():
    """The job starts again on the same machine, whose local caches stay."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def test_an_operators_gradient_is_not_stale_in_the_local_cache():
    found = []
    for slope in (4, 5):
        restart()
        x = torch.ones(8, requires_grad=True)
        compiled(module(OPERATOR, SLOPE=slope, DTYPE=torch.float32).scaled)(x).sum().backward()
        found.append(x.grad[0].item())
    assert found == [4, 5]
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] == 1  # The forward graph.
    assert not list(Path(cache_dir()).glob("aotautograd/*/*"))


def test_a_lowering_is_not_stale_in_the_local_cache():
    for scale in (4, 5):
        restart()
        with pytest.MonkeyPatch.context() as patch:
            a_lowering(patch, scale)
            assert compiled(torch.cos)(torch.ones(8))[0] == scale


@pytest.mark.parametrize("order", [(None, 2, 1), (2, None)], ids=str)
def test_which_inputs_overlap(new_machine, order):
    def reads_between_writes(written, read):
        written.mul_(2)
        seen = read + 1
        written.mul_(2)
        return seen

    def call(function, offset):
        memory = torch.arange(8.0)
        return function(memory[:4], torch.arange(8.0)[2:6] if offset is None else memory[offset : offset + 4])

    for offset in order:
        new_machine()
        assert_close(call(compiled(reads_between_writes), offset), call(reads_between_writes, offset))


REPLACEMENTS = {
    "an operator": lambda: ("__mul__", module("import torch\nf = lambda a, b: torch.mul(a, b) + 1").f),
    "a method of torch's own": lambda: ("sin", torch.Tensor.cos),
    "a property": lambda: ("T", property(module("import torch\nf = lambda a: torch.neg(a)").f)),
}


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_a_replaced_method_of_tensor_counts_on_actors_and_in_the_store(
    new_machine, every_graph_is_sent, replacement
):
    def function(x):
        return (x * 3).sin() + x.T

    def agrees_with_stock():
        new_machine()
        found = compiled(function)(x)
        with torch.compiler.config.patch(force_disable_caches=True):
            return torch.allclose(found, torch.compile(function, backend="aot_eager")(x), atol=1e-5)

    x = torch.randn(4, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, *REPLACEMENTS[replacement]())
        assert agrees_with_stock()
        assert raycompile.stats().graphs_remote == 0
    assert agrees_with_stock()


def test_stock_finds_no_entry_of_ours(every_graph_is_sent):
    """An actor's backward graph overwrites saved tensors, and stock would refuse to retain it."""
    x = torch.randn(8, 8, requires_grad=True)
    for backend in ("raycompile", "inductor"):
        restart()
        loss = torch.compile(saves_a_product, backend=backend)(x).sum()
        assert_close(*(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)))
    found = torch._dynamo.utils.counters
    assert (found["aot_autograd"]["autograd_cache_hit"], found["inductor"]["fxgraph_cache_hit"]) == (0, 0)
    assert raycompile.stats().graphs_remote == 1


def test_another_release_finds_no_graph(new_machine, monkeypatch):
    compiled(torch.sin)(torch.ones(8))
    new_machine()
    monkeypatch.setattr(keys, "own_code", lambda: "another release")
    compiled(torch.sin)(torch.ones(8))
    assert (hits(), raycompile.stats().miss_reasons) == (0, {"raycompile_release": 1})


@pytest.mark.parametrize("is_sent", [False, True])
def test_no_entry_holds_the_environment(request, monkeypatch, is_sent):
    """Later versions of torch write the script that has it only for a trace."""
    request.getfixturevalue("every_graph_is_sent") if is_sent else None
    monkeypatch.setenv("DYNAMODB_SECRET_ACCESS_KEY", "hunter2")
    finish = CompiledFxGraph.__init__

    def with_script(entry, *args, **kwargs):
        finish(entry, *args, **kwargs)
        entry.runnable_graph_str = entry.runnable_graph_str or generate_env_vars_string()

    monkeypatch.setattr(CompiledFxGraph, "__init__", with_script)
    compiled(saves_a_product)(torch.randn(8, 8, requires_grad=True)).sum().backward()
    entries = [it.read_bytes() for it in Path(cache_dir()).glob("fxgraph/*/*/*")]
    assert [b"hunter2" in it or b"os.environ[" in it for it in entries] == [False, False]
    assert raycompile.stats().graphs_remote == is_sent


def test_an_option_that_synchronises_cache_look_ups_keeps_the_store_out(new_machine):
    if not hasattr(torch._functorch.config, "_sync_cache_decision_cross_ranks"):
        pytest.skip("this torch has no such option")
    with torch._functorch.config.patch(_sync_cache_decision_cross_ranks=True):
        compiled(torch.sin)(torch.ones(8))
    assert "graph_runs_collectives" in raycompile.stats().fallback_reasons
