"""Hooks that brief a helper during the forward graph's compile, and take its code at the first backward.

The code is taken only under Inductor's own key, as a cached graph would be. A wrong guess costs idle cores.
"""

import contextlib
import logging
import operator
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor import config, memory
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import FxGraphCache
from torch._inductor.output_code import CompiledFxGraphConstantsWithGm
from torch._inductor.utils import any_is_symbolic

from raycompile.inductor import registered, scope
from raycompile.inductor.backward.helper import BackwardHelper
from raycompile.inductor.backward.room import has_room
from raycompile.inductor.graph_hooks import uses_gpu
from raycompile.inductor.hook import Hook
from raycompile.inductor.scope import holding
from raycompile.inductor.session import Session
from raycompile.inductor.store_hooks import runs_collectives
from raycompile.report import activity
from raycompile.report.counters import counters

log = logging.getLogger(__name__)

FEWEST_NODES = 200  # A smaller graph is through before a helper has imported torch.
_MOST_AT_WORK = 2

# These time kernels, call the user's code, or write files as codegen goes.
_NOT_AHEAD = (
    "force_disable_caches",
    "cpp_wrapper",
    "fx_wrapper",
    "benchmark_fusion",
    "post_grad_custom_pre_pass",
    "post_grad_custom_post_pass",
    "trace.enabled",
    "triton.autotune_at_compile_time",
)


@dataclass
class _Plan:
    """What is known so far of the graph that AOTAutograd is at."""

    helper: BackwardHelper | None = None
    is_for_gpu: bool = False
    forward: Any = None
    backward: Any = None
    outputs: list[str] = field(default_factory=list)
    extra: Any = None
    brief: Any = None


_plan: ContextVar[_Plan | None] = ContextVar("raycompile_plan", default=None)
briefed: deque[BackwardHelper] = deque(maxlen=16)
os.register_at_fork(after_in_child=briefed.clear)


@contextlib.contextmanager
def _trying() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.debug("cannot compile a backward graph ahead", exc_info=True)


def _is_worth_it(session: Session, inputs: list[Any]) -> bool:
    """With symbolic shapes, the backward graph's guards must reach this process."""
    logs = torch._logging._internal.log_state
    is_watched = logs.artifact_names or logs.log_qname_to_level or os.environ.get("TORCH_TRACE")
    return (
        session.settings.backward_ahead
        and not (session.is_serial or session.is_tuning_widely or is_watched or torch.version.hip)
        and config.fx_graph_cache
        and not (torch._functorch.config.bundled_autograd_cache or runs_collectives())
        and (config.reorder_for_peak_memory or not session.settings.record)
        and config.triton.descriptive_names != "torch"
        and not any(operator.attrgetter(*_NOT_AHEAD)(config))
        and not any_is_symbolic(*inputs)
        and has_room()
        and sum(not helper.has_ended for helper in briefed) < _MOST_AT_WORK
    )


def _compile_module(original: Callable[..., Any], mod: Any, *args: Any, **kwargs: Any) -> Any:
    """AOTAutograd takes Dynamo's graph, and has the forward graph compiled, within this call."""
    is_large = isinstance(mod, torch.fx.GraphModule) and len(mod.graph.nodes) >= FEWEST_NODES
    plan = _Plan() if is_large and scope.current() is not None else None
    try:
        with holding(_plan, plan):
            return original(mod, *args, **kwargs)
    finally:
        if plan is not None and plan.helper is not None and plan.helper not in briefed:
            plan.helper.stop()


def _trace(original: Callable[..., Any], aot_state: Any, *args: Any, **kwargs: Any) -> Any:
    """No cache has this graph, and tracing it takes about as long as the helper's imports."""
    if (plan := _plan.get()) and (session := scope.current()) and aot_state.needs_autograd:
        with _trying():
            if plan.helper is None and _is_worth_it(session, aot_state.flat_args):
                from raycompile.inductor.backward.gpus import Gpus

                plan.is_for_gpu = uses_gpu(aot_state.flat_args)
                plan.helper = BackwardHelper(Gpus.here() if plan.is_for_gpu else None)
    return original(aot_state, *args, **kwargs)


def _partition(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    forward, backward = original(*args, **kwargs)
    if (plan := _plan.get()) and plan.helper:
        plan.forward, plan.backward = forward, backward
        plan.outputs = [getattr(node, "name", "") for node in forward.graph.output_node().args[0]]
    return forward, backward


def _compile_forward(original: Callable[..., Any], gm: Any, *args: Any, **kwargs: Any) -> Any:
    if (plan := _plan.get()) and gm is plan.forward:
        plan.extra = kwargs.get("compiler_config_extra")
    return original(gm, *args, **kwargs)


def _brief(plan: _Plan, helper: BackwardHelper, kwargs: dict[str, Any]) -> None:
    """We guess that lowering will keep the strides of what the forward graph saves."""
    from raycompile.inductor.backward import brief, changes

    for node in plan.backward.graph.nodes:
        if node.op == "call_function" and not changes.is_standard(node.target):
            raise LookupError(f"it has {node.target}")
    if any_is_symbolic(*(inputs := list(_inputs(plan).values()))):
        raise LookupError("its shapes depend on data")
    if additions := registered.find():
        raise LookupError(f"Inductor has been given {additions[0].place}")
    plan.brief = brief.begin(plan.backward, plan.extra, kwargs, plan.is_for_gpu)
    helper.send(brief.finish(plan.brief, inputs))
    briefed.append(helper)


def _inputs(plan: _Plan) -> dict[str, Any]:
    return {node.name: node.meta["val"] for node in plan.backward.graph.find_nodes(op="placeholder")}


def _lowered(original: Callable[..., Any], lowering: Any) -> Any:
    """If the guess was wrong, the helper starts again."""
    if (plan := _plan.get()) and plan.helper and plan.helper in briefed and lowering.module is plan.forward:
        with _trying():
            from raycompile.inductor.backward import brief

            inputs, changed = _inputs(plan), {}
            for name, output in zip(plan.outputs, lowering.graph_outputs, strict=True):
                if not isinstance(value := inputs.get(name), torch.Tensor):
                    continue
                if (strides := tuple(map(int, output.get_layout().stride))) != value.stride():
                    changed[name] = value.as_strided(value.size(), strides)
            if changed:
                plan.helper.send(brief.finish(plan.brief, list((inputs | changed).values())))
    return original(lowering)


def _look_up(original: Callable[..., Any], key: str, *args: Any, **kwargs: Any) -> Any:
    if (session := scope.current()) is not None:
        session.graph_key = key
    return original(key, *args, **kwargs)


def _generate(original: Callable[..., Any], gm: Any, *args: Any, **kwargs: Any) -> Any:
    if (plan := _plan.get()) and plan.helper and gm is plan.forward:
        with _trying():
            _brief(plan, plan.helper, kwargs)
    elif briefed and kwargs.get("is_backward") and (session := scope.current()) is not None:
        graph = _take(session.graph_key, gm)
        if graph is not None:
            counters.add("graphs_ahead")
            return graph
    return original(gm, *args, **kwargs)


def _take(key: str, gm: Any) -> Any:
    """The graph from a helper, if one has it. Its kernels are built and loaded as if codegen had run here."""
    if (helper := next((helper for helper in briefed if helper.key == key), None)) is None:
        log.debug("no helper has started on the backward graph %s", key)
        return None
    briefed.remove(helper)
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
