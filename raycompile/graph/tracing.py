"""Runs AOTAutograd on a request, and stops before code is generated. It is the same here and on an actor."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch._aot_autograd.schemas import AOTAutogradCacheInfo
from torch._functorch.partitioners import must_recompute
from torch._guards import TracingContext, tracing
from torch._inductor import compile_fx, inductor_prims
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from raycompile.graph import fitting, piece_facts
from raycompile.graph.aten import AtenGraph, SavedTensor, foresee_saved_strides
from raycompile.graph.caching import store_hooks
from raycompile.graph.request import Linking
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.types import AutogradEntry

_Graph = TypeVar("_Graph")

_BOTH_GRAPHS_AND_NO_CACHE = {
    "force_non_lazy_backward_lowering": True,
    "enable_autograd_cache": False,
    "enable_remote_autograd_cache": False,
}
_DEFAULT_OPTIONS = {"static_input_idxs": (), "is_backward": False, "is_inference": False, "layout_opt": None}


@dataclasses.dataclass(frozen=True)
class Traced(Generic[_Graph]):
    entry: AutogradEntry
    """It names no code yet. That of a piece has the piece's facts."""

    forward: _Graph
    backward: _Graph | None
    saved: list[SavedTensor]


class _Capture(TracingContext):  # type: ignore[misc]
    """In this context, AOTAutograd makes its cache entry whatever the graph, and leaves it here."""

    entry: AutogradEntry = None
    is_piece = False


def trace(graph: GraphModule, inputs: Sequence[object], context: TracingContext) -> Traced[AtenGraph]:
    """Guards go to the shape environment of ``context``."""
    graphs, began = list[AtenGraph](), time.monotonic()

    def keep(module: GraphModule, examples: Sequence[object], **given: Any) -> Any:
        options = {name: given.get(name, default) for name, default in _DEFAULT_OPTIONS.items()}
        donated = TracingContext.get().fw_metadata.bw_donated_idxs if options["is_backward"] else None
        graphs.append(AtenGraph(module, list(examples), options, donated))

        def stub(_inputs: list[object]) -> None:
            raise AssertionError("this graph was only traced")

        vars(stub).update(_boxed_call=True, _fx_graph_cache_key="none", _time_taken_ns=0)
        return stub

    capture = _Capture(context.fake_mode)
    capture.tensor_to_context, capture.is_piece = context.tensor_to_context, Linking.of(graph) is not None
    with tracing(capture), torch._functorch.config.patch(_BOTH_GRAPHS_AND_NO_CACHE):
        compile_fx.compile_fx(graph, inputs, keep)
    if (entry := capture.entry) is None:
        raise LookupError("AOTAutograd made no entry for it")
    setattr(entry, store_hooks.TRACING_S, time.monotonic() - began)
    forward, backward = (*graphs, None)[:2]
    assert forward is not None
    with context.fake_mode, torch._dispatch.python.enable_python_dispatcher():
        if (linking := Linking.of(graph)) is not None:
            piece_facts.attach(entry, facts := piece_facts.read(entry, forward, backward))
            if facts.obstacle is None:
                fitting.fit(entry, forward, backward, linking)
        if backward is None:
            return Traced(entry, forward, None, [])
        inner = entry.maybe_subclass_meta.fw_metadata if entry.maybe_subclass_meta else entry.runtime_metadata
        saved = range(len(forward.outputs))[inner.tensors_saved_for_backwards_slice]
        foreseen = foresee_saved_strides(forward, backward, saved, inner.num_symints_saved_for_bw)
    return Traced(entry, forward, backward, foreseen)


def _compile_traced(original: Callable[..., Any], aot_state: Any, *args: object, **kwargs: object) -> Any:
    """AOTAutograd makes an entry only if its configuration says where to save it."""
    if isinstance(TracingContext.try_get(), _Capture):
        sizes = AOTAutogradCache._filter_backed_symints(aot_state.flat_args)
        where = AOTAutogradCacheInfo("", time.time_ns(), forward_symints=sizes)
        aot_state.aot_config = dataclasses.replace(aot_state.aot_config, cache_info=where)
    return original(aot_state, *args, **kwargs)


def _save_entry(original: Callable[..., None], key: str, entry: Any, *args: object, **kwargs: object) -> None:
    if isinstance(capture := TracingContext.try_get(), _Capture):
        capture.entry = entry
    else:
        original(key, entry, *args, **kwargs)


def _fuse_seeds(original: Callable[..., int], graph: torch.fx.Graph) -> int:
    """From torch 2.14 on, the backward pass draws again the seeds that a checkpointed block uses first.

    A piece is given its seeds, and so must save them.
    """
    count = original(graph)
    if isinstance(capture := TracingContext.try_get(), _Capture) and capture.is_piece:
        for draw in filter(must_recompute, graph.find_nodes(op="call_function", target=inductor_prims.seeds)):
            draw.meta |= {"recompute": CheckpointPolicy.MUST_SAVE, piece_facts.WAS_CHECKPOINTED: True}
    return count


HOOKS = [
    Hook("torch._inductor.fx_passes.replace_random:fuse_seed_creation_pass", ("graph",), _fuse_seeds),
    Hook("torch._functorch.aot_autograd:aot_stage2_compile", ("aot_state",), _compile_traced),
    Hook(
        "torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save", ("key", "entry"), _save_entry
    ),
]
