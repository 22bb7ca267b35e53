"""Looks a request up in torch's two caches, and saves its entries there. The store is behind both."""

import contextlib
import copy
import inspect
import logging
import os
import pickle
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import compiled_autograd
from torch._functorch import aot_autograd
from torch._functorch._aot_autograd import autograd_cache
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.schemas import AOTAutogradCacheInfo
from torch._guards import TracingContext
from torch._inductor import compile_fx, config
from torch._inductor.codecache import FxGraphCache
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.output_code import CompiledFxGraphConstants
from torch._inductor.triton_bundler import TritonBundler
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from raycompile.compilation import untrusted_timings
from raycompile.compilation.compilation import Compilation
from raycompile.graph.aten import AtenGraph, CudaGraphs
from raycompile.graph.caching import keys, registered, store_hooks
from raycompile.graph.caching.fingerprint import NoKeyError
from raycompile.graph.request import Linking
from raycompile.torch_api.types import AutogradEntry

log = logging.getLogger(__name__)

# From torch 2.14 on, the key is made before the pre-grad passes, and from other arguments.
_KEY_COMES_FIRST = "compiler_config_extra" in inspect.signature(autograd_cache.autograd_cache_key).parameters


class Prepared(NamedTuple):
    """A graph's inputs as AOTAutograd takes them."""

    fake_inputs: list[Any]
    aot_config: Any

    @property
    def sizes(self) -> list[torch.SymInt]:
        """The symbolic ones. Guards are written in terms of these."""
        return AOTAutogradCache._filter_backed_symints(self.fake_inputs)  # type: ignore[no-any-return]


@contextlib.contextmanager
def _as_in_compile_fx() -> Iterator[None]:
    """So that a key comes out as it does for a graph that is given to ``compile_fx``."""
    with (
        torch._functorch.config.patch(
            unlift_effect_tokens=True, selective_decompose=config.selective_decompose
        ),
        torch._dispatch.python.enable_python_dispatcher(),
        V.set_fake_mode(TracingContext.get().fake_mode),
        compiled_autograd._disable(),
    ):
        yield


def prepare(graph: GraphModule, inputs: Sequence[object]) -> Prepared:
    boxes = {} if _KEY_COMES_FIRST else {"boxed_forward_device_index": None}
    is_eager = torch._functorch.config.force_non_lazy_backward_lowering
    with _as_in_compile_fx():
        _, _, _, _, fake_inputs, _, aot_config, *_ = aot_autograd.prepare_aot_module_simplified(
            *(graph, inputs, None, select_decomp_table(), True),
            ignore_shape_env=False,
            flatten=False,
            force_non_lazy_backward_lowering=is_eager,
            **boxes,
        )
    return Prepared(list(fake_inputs), aot_config)


def autograds_key(graph: GraphModule, prepared: Prepared) -> str:
    """Raises NoKeyError if AOTAutograd's cache cannot be used for the graph."""
    if not autograd_cache.should_use_local_autograd_cache():
        raise NoKeyError("graph_caches_are_off", "AOTAutograd's cache is off")
    if config.pre_grad_custom_pass is not None and not _KEY_COMES_FIRST and registered.in_options():
        raise NoKeyError("graph_key_unknown", "a pass changes the graph before its key is made")
    arguments = prepared.fake_inputs, prepared.aot_config
    try:
        with _as_in_compile_fx():
            if _KEY_COMES_FIRST:
                key, _ = autograd_cache.autograd_cache_key(
                    graph, *arguments, compile_fx.create_compiler_config_extra(graph)
                )
            else:
                if Linking.of(graph) is None:  # No call of compile_fx looks for a piece.
                    compile_fx.run_pre_grad_passes(graph, prepared.fake_inputs)
                with autograd_cache.sanitize_gm_for_cache(graph):
                    key, _ = autograd_cache.autograd_cache_key(graph, *arguments, CudaGraphs.new()._asdict())
    except Exception as error:  # As in torch, any error only means that the graph is not cached.
        raise NoKeyError("", f"AOTAutograd has no key for it: {error}") from None
    if (obstacle := keys.latest_obstacle()) is not None:
        keys.unsaved -= Counter([key])
        raise NoKeyError(obstacle.reason, str(obstacle))
    return key  # type: ignore[no-any-return]


def is_on_this_machine(key: str) -> bool:
    """Whether AOTAutograd's local cache has any entry under the key. Nothing is loaded or counted."""
    return os.path.exists(AOTAutogradCache._get_tmp_dir_for_key(key))


def look_up(key: str, prepared: Prepared) -> tuple[AutogradEntry, list[Any]] | None:
    """AOTAutograd's entry, with the loaded code of its forward graph and of any backward graph."""
    is_remote = autograd_cache.should_use_remote_autograd_cache()
    if (
        found := AOTAutogradCache._lookup(key, True, is_remote, prepared.fake_inputs, {}, prepared.aot_config)
    ) is None:
        return None
    entry = found[0]
    try:
        codes = [
            it.load(prepared.fake_inputs) for it in (entry.compiled_fw, entry.compiled_bw) if it is not None
        ]
    except autograd_cache.FXGraphCacheMiss:
        return None
    torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] += 1
    return (entry, codes) if hold(entry.guards_expr, prepared) else None


def hold(guards: str | None, prepared: Prepared) -> bool:
    """Whether guards from another process hold for these inputs. If so, they become Dynamo's guards too."""
    if not guards:
        return True
    examples = [it.node.hint for it in prepared.sizes]
    return all(AOTAutogradCache.evaluate_guards(guards, sizes) for sizes in (examples, prepared.sizes))


def guards_on(sizes: list[torch.SymInt]) -> str | None:
    """All that the current shape environment has assumed of these sizes."""
    return AOTAutogradCache.generate_guards_expression(AOTAutogradCacheInfo("", 0, sizes))  # type: ignore[no-any-return]


def has_code(key: str, graph: AtenGraph) -> bool:
    """Whether Inductor's cache or the store has it. Call this while ``compiling``, after making the key."""
    examples = [it.node.hint for it in FxGraphCache._filter_backed_symints(graph.inputs)]
    evaluate = TracingContext.get().fake_mode.shape_env.evaluate_guards_expression
    return FxGraphCache.find_guarded_entry(key, True, None, evaluate, examples)[0] is not None


def load_code(compilation: Compilation, key: str, code: Any, is_trusted: bool) -> None:
    """Load a graph actor's code, which builds its kernels. It is saved with their binaries, as stock's is."""
    code._fx_graph_cache_key = key
    saved = copy.copy(code)
    store_hooks.expect(compilation, key)
    if not is_trusted:
        untrusted_timings.note_use()
    TritonBundler.begin_compile()
    try:
        if FxGraphCache.cache_hit_post_compile(code, {}, CompiledFxGraphConstants())[0] is None:
            raise OSError("its module could not be written")
        saved.set_triton_bundle(TritonBundler.collect()[0])
    finally:
        TritonBundler.end_compile()
    with store_hooks.ignoring_failure():
        FxGraphCache._write_to_local_cache(key, pickle.dumps(saved))


def save(key: str, entry: AutogradEntry, codes: Sequence[Any], prepared: Prepared) -> None:
    """As in torch, there is no entry for a graph whose code is not in Inductor's cache."""
    if not all(getattr(code, "_fx_graph_cache_key", None) for code in codes):
        return
    entry = copy.copy(entry)
    for name, code in zip(("compiled_fw", "compiled_bw"), codes, strict=False):
        setattr(entry, name, named := copy.copy(getattr(entry, name)))
        named.fx_graph_cache_info = code._fx_graph_cache_key, []
        named.fx_graph_guard_expr = code.guards_expr
    with store_hooks.ignoring_failure():
        entry.guards_expr = guards_on(prepared.sizes)
        AOTAutogradCache.save(key, entry, remote=autograd_cache.should_use_remote_autograd_cache())
