"""This process's once-only imports and set-up, done step by step while it waits for graph actors."""

import contextlib
import functools
import gc
import importlib
from collections.abc import Callable

import torch

from raycompile.report import activity

# An actor reports no kernel for the first seconds of a graph that takes this long.
_LONG_S = 15.0

# A graph that takes this long leaves time for a full garbage collection.
_TIME_TO_COLLECT_S = 2.0

# What a generated module imports. cudagraph_trees must not be among them: it ties its state to the importing
# thread, and torch 2.11 frees that state while it is in use once that thread or its backward() ends.
_NEEDED_TO_LOAD = ("codegen.memory_planning", "runtime.triton_heuristics", "select_algorithm")


def _register_patterns() -> None:
    """This takes seconds, and only serves a later graph that is too small to send."""
    from torch._inductor.fx_passes import joint_graph, post_grad

    gpu = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None
    joint_graph.lazy_init(gpu or torch.device("cpu"))
    post_grad.lazy_init()


def _collect_garbage() -> None:
    """Tracing has made a full collection due, which would otherwise stop the first step for half a second."""
    if gc.isenabled():
        gc.collect()


_steps: list[tuple[float, Callable[[], object]]] = [
    *((0.0, functools.partial(importlib.import_module, f"torch._inductor.{it}")) for it in _NEEDED_TO_LOAD),
    (_TIME_TO_COLLECT_S, _collect_garbage),
    (_LONG_S, _register_patterns),
]
"""Each with the least time that the awaited graph must be expected to take."""


def do_next(awaited_s: float) -> bool:
    """False if no step is left that fits."""
    if not _steps or _steps[0][0] > awaited_s:
        return False
    # Inductor repeats a step that fails, and raises the error itself.
    with contextlib.suppress(Exception), activity.step("setting up"):
        _steps.pop(0)[1]()
    return True
