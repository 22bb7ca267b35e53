"""Hooks that make a cached backward graph safe for a program other than the one that compiled it.

Its code may overwrite the saved tensors that AOTAutograd *donates* to it. None are donated if the first
``backward()`` retains the graph, nor are any that the forward graph returns. torch's keys hold neither fact.
"""

import copy
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor.utils import get_donated_idxs
from torch._prims_common import clone_preserve_strides
from torch.fx import GraphModule

from raycompile.compilation import context
from raycompile.torch_api.hook import Hook


def with_donated(
    original: Callable[..., Any],
    gm: GraphModule,
    example_inputs: Sequence[object],
    fx_kwargs: Any,
    *args: object,
    **kwargs: object,
) -> Any:
    key, details = original(gm, example_inputs, fx_kwargs, *args, **kwargs)
    if fx_kwargs.get("is_backward"):
        key += hashlib.sha256(repr(get_donated_idxs() or []).encode()).hexdigest()[:16]
    return key, details


def _hash_if_ours(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs) if context.current() is None else with_donated(original, *args, **kwargs)


def _load(original: Callable[..., Any], entry: Any, *args: object, **kwargs: object) -> Any:
    """AOTAutograd takes its entry before any ``backward()``, and would raise at one that retains."""
    donated = entry.runtime_metadata.bw_donated_idxs
    if donated and entry.compiled_bw is not None and context.current() is not None:
        entry = copy.copy(entry)  # torch may save the original again.
        entry.runtime_metadata = copy.copy(entry.runtime_metadata)
        entry.runtime_metadata.bw_donated_idxs = []
        entry.compiled_bw = copy.copy(entry.compiled_bw)
        finish = entry.compiled_bw.post_compile
        entry.compiled_bw.post_compile = lambda *args: _copying_if_retained(finish(*args), donated)
    return original(entry, *args, **kwargs)


def _copying_if_retained(
    backward: Callable[[list[Any]], Any], donated: list[int]
) -> Callable[[list[Any]], Any]:
    @functools.wraps(backward)
    def run(inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            copy_donated(inputs, donated)
        return backward(inputs)

    return run


def copy_donated(inputs: list[Any], donated: list[int]) -> None:
    """For a backward pass that retains its graph, and so will need the saved tensors again."""
    for index in donated:
        inputs[index] = clone_preserve_strides(inputs[index])


_HASH = "torch._inductor.codecache:compiled_fx_graph_hash", ("gm", "example_inputs", "fx_kwargs")
_ENTRY = "torch._functorch._aot_autograd.aot_autograd_result:GenericAOTAutogradResult"

HOOKS = [Hook(*_HASH, _hash_if_ours), Hook(_ENTRY + ".wrap_post_compile", ("self",), _load)]
