"""Hooks that send the backward graph to a helper during the forward graph's compile.

The first ``backward()`` takes its code only under Inductor's own key, as it would a cached graph. A wrong
guess costs idle cores.
"""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor import memory
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import FxGraphCache
from torch._inductor.output_code import CompiledFxGraphConstantsWithGm
from torch._inductor.utils import any_is_symbolic
from torch.fx import GraphModule

from raycompile.inductor.compat.hook import Hook
from raycompile.inductor.core import context
from raycompile.inductor.core.context import bound
from raycompile.inductor.core.traits import uses_gpu
from raycompile.inductor.graphs import registered
from raycompile.inductor.graphs.backward import LOGGER, eligibility
from raycompile.inductor.graphs.backward.device_facts import Gpus
from raycompile.inductor.graphs.backward.helper import BackwardHelper
from raycompile.inductor.graphs.backward.snapshot import GraphSnapshot
from raycompile.report import activity
from raycompile.report.counters import counters

log = logging.getLogger(LOGGER)

_MOST_AT_WORK = 2


@dataclass
class _Plan:
    """What is known so far of the graph that AOTAutograd is at."""

    helper: BackwardHelper | None = None
    is_for_gpu: bool = False
    forward: Any = None
    backward: Any = None
    outputs: list[str] = field(default_factory=list)
    extra: Any = None
    snapshot: GraphSnapshot | None = None


_plan: ContextVar[_Plan | None] = ContextVar("raycompile_plan", default=None)

# The helpers that have been sent a graph whose first backward() is still to come.
pending_helpers: deque[BackwardHelper] = deque(maxlen=16)
os.register_at_fork(after_in_child=pending_helpers.clear)


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.debug("cannot compile a backward graph ahead", exc_info=True)


def _compile_module(original: Callable[..., Any], mod: Any, *args: object, **kwargs: object) -> Any:
    """AOTAutograd takes Dynamo's graph, and has the forward graph compiled, within this call."""
    is_large = isinstance(mod, torch.fx.GraphModule) and len(mod.graph.nodes) >= eligibility.FEWEST_NODES
    plan = _Plan() if is_large and context.current() is not None else None
    try:
        with bound(_plan, plan):
            return original(mod, *args, **kwargs)
    finally:
        if plan is not None and plan.helper is not None and plan.helper not in pending_helpers:
            plan.helper.stop()


def _trace(original: Callable[..., Any], aot_state: Any, *args: object, **kwargs: object) -> Any:
    """No cache has this graph, and tracing it takes about as long as the helper's imports."""
    if (plan := _plan.get()) and (compilation := context.current()) and aot_state.needs_autograd:
        with _trying():
            has_slot = plan.helper is None and sum(not it.has_ended for it in pending_helpers) < _MOST_AT_WORK
            if has_slot and eligibility.is_worth_a_helper(compilation, aot_state.flat_args):
                plan.is_for_gpu = uses_gpu(aot_state.flat_args)
                plan.helper = BackwardHelper(Gpus.here() if plan.is_for_gpu else None)
    return original(aot_state, *args, **kwargs)


def _partition(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    forward, backward = original(*args, **kwargs)
    if (plan := _plan.get()) and plan.helper:
        plan.forward, plan.backward = forward, backward
        plan.outputs = [getattr(node, "name", "") for node in forward.graph.output_node().args[0]]
    return forward, backward


def _compile_forward(original: Callable[..., Any], gm: GraphModule, *args: object, **kwargs: object) -> Any:
    if (plan := _plan.get()) and gm is plan.forward:
        plan.extra = kwargs.get("compiler_config_extra")
    return original(gm, *args, **kwargs)


def _send_graph(plan: _Plan, helper: BackwardHelper, kwargs: dict[str, Any]) -> None:
    """We guess that lowering will keep the strides of what the forward graph saves."""
    for node in plan.backward.graph.nodes:
        if node.op == "call_function" and not eligibility.is_standard(node.target):
            raise LookupError(f"it has {node.target}")
    if any_is_symbolic(*(inputs := list(_inputs(plan).values()))):
        raise LookupError("its shapes depend on data")
    if additions := registered.find():
        raise LookupError(f"Inductor has been given {additions[0].place}")
    plan.snapshot = GraphSnapshot.capture(plan.backward, plan.extra, kwargs, plan.is_for_gpu)
    helper.send(plan.snapshot.dumps(inputs))
    pending_helpers.append(helper)


def _inputs(plan: _Plan) -> dict[str, Any]:
    return {node.name: node.meta["val"] for node in plan.backward.graph.find_nodes(op="placeholder")}


def _lowered(original: Callable[..., Any], lowering: Any) -> Any:
    """If the guess was wrong, the helper starts again."""
    if (
        (plan := _plan.get())
        and plan.snapshot
        and plan.helper in pending_helpers
        and lowering.module is plan.forward
    ):
        with _trying():
            inputs, changed = _inputs(plan), {}
            for name, output in zip(plan.outputs, lowering.graph_outputs, strict=True):
                if not isinstance(value := inputs.get(name), torch.Tensor):
                    continue
                if (strides := tuple(map(int, output.get_layout().stride))) != value.stride():
                    changed[name] = value.as_strided(value.size(), strides)
            if changed and plan.helper:
                plan.helper.send(plan.snapshot.dumps(list((inputs | changed).values())))
    return original(lowering)


def _look_up(original: Callable[..., Any], key: str, *args: object, **kwargs: object) -> Any:
    if (compilation := context.current()) is not None:
        compilation.graph_key = key
    return original(key, *args, **kwargs)


def _generate(original: Callable[..., Any], gm: GraphModule, *args: object, **kwargs: object) -> Any:
    if (plan := _plan.get()) and plan.helper and gm is plan.forward:
        with _trying():
            _send_graph(plan, plan.helper, kwargs)
    elif pending_helpers and kwargs.get("is_backward") and (compilation := context.current()) is not None:
        graph = _take(compilation.graph_key, gm)
        if graph is not None:
            counters.add("graphs_ahead")
            return graph
    return original(gm, *args, **kwargs)


def _take(key: str, gm: GraphModule) -> Any:
    """The graph from a helper, if one has it. Its kernels are built and loaded as if codegen had run here."""
    if (helper := next((helper for helper in pending_helpers if helper.key == key), None)) is None:
        log.debug("no helper has started on the backward graph %s", key)
        return None
    pending_helpers.remove(helper)
    try:
        for kind, news in activity.each_awaited("the backward graph's code", helper.news()):
            if helper.key != key:
                break
            if kind == "kernel":
                AsyncCompile().triton(*news)
            elif kind == "memory":
                memory.signpost_event(*news)
            else:
                return FxGraphCache.cache_hit_post_compile(news, {}, CompiledFxGraphConstantsWithGm(gm))[0]
    finally:
        helper.stop()
    return None


_COMPILE_FX = "torch._inductor.compile_fx:"

HOOKS = [
    Hook("torch._dynamo.backends.common:aot_module_simplified", ("mod",), _compile_module),
    Hook("torch._functorch.aot_autograd:aot_stage1_graph_capture", ("aot_state",), _trace),
    Hook(_COMPILE_FX + "partition_fn", ("gm",), _partition),
    Hook(_COMPILE_FX + "compile_fx_forward", ("gm",), _compile_forward),
    Hook(_COMPILE_FX + "fx_codegen_and_compile", ("gm",), _generate),
    Hook("torch._inductor.graph:GraphLowering.compile_to_module", ("self",), _lowered),
    Hook("torch._inductor.codecache:FxGraphCache.load_with_key", ("key",), _look_up),
]
