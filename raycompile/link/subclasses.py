"""A piece's code takes plain tensors only. These take a subclass such as DTensor apart and rebuild it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.runtime_wrappers import AOTDispatchAutograd, AOTDispatchSubclassWrapper
from torch._functorch._aot_autograd.subclass_utils import wrap_tensor_subclasses
from torch.fx import Proxy

from raycompile.graph.compiled import CompiledPiece
from raycompile.torch_api.types import AutogradEntry, Boxed


def around_forward(piece: CompiledPiece) -> Boxed:
    entry = piece.entry
    wrapper = AOTDispatchSubclassWrapper(
        trace_joint=entry.compiled_bw is not None,
        fw_only=None,
        maybe_subclass_meta=entry.maybe_subclass_meta,
        num_fw_outs_saved_for_bw=entry.num_fw_outs_saved_for_bw,
    )
    return wrapper.post_compile(piece.forward, piece.aot_config, runtime_metadata=entry.runtime_metadata)  # type: ignore[no-any-return]


def around_backward(entry: AutogradEntry, code: Boxed) -> Boxed:
    if entry.maybe_subclass_meta is None:
        return code

    def backward(arguments: list[Any]) -> Sequence[Any]:
        arguments[_tangents(entry)] = _take_apart(entry, *arguments[_tangents(entry)])
        return _rebuild(entry, *code(arguments))

    return backward


def around_traced_backward(
    entry: AutogradEntry, inline: Boxed, in_graph: Callable[[Callable[..., Any]], Callable[..., Proxy]]
) -> Boxed:
    """The same, for a backward graph that is written into the graph of compiled autograd."""
    if entry.maybe_subclass_meta is None:
        return inline
    inner = entry.maybe_subclass_meta.fw_metadata

    @torch._dynamo.allow_in_graph  # type: ignore[untyped-decorator]
    def take_apart(*tangents: Any) -> list[Any]:
        return _take_apart(entry, *tangents)

    @torch._dynamo.allow_in_graph  # type: ignore[untyped-decorator]
    def rebuild(*parts: Any) -> Sequence[Any]:
        return _rebuild(entry, *parts)

    def backward(arguments: list[Any]) -> Sequence[Any]:
        parts = in_graph(take_apart)(*arguments[_tangents(entry)])
        arguments[_tangents(entry)] = [parts[n] for n in range(len(inner.subclass_tangent_meta))]
        gradients = in_graph(rebuild)(*inline(arguments))
        return [gradients[n] for n in range(len(entry.runtime_metadata.input_info))]

    return backward


def _tangents(entry: AutogradEntry) -> slice:
    start = entry.num_fw_outs_saved_for_bw
    return slice(start, start + len(entry.runtime_metadata.subclass_tangent_meta))


def _take_apart(entry: AutogradEntry, *tangents: Any) -> list[Any]:
    pairs = zip(tangents, entry.runtime_metadata.subclass_tangent_meta, strict=True)
    return [part for pair in pairs for part in AOTDispatchAutograd.process_runtime_tangent(*pair)[1]]


def _rebuild(entry: AutogradEntry, *parts: Any) -> Sequence[Any]:
    metas = entry.maybe_subclass_meta.grad_input_metas
    return tuple(
        wrap_tensor_subclasses(parts, subclass_metas=metas, included_subclass_symints=True, is_runtime=True)
    )
