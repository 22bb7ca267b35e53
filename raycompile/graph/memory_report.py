"""Hooks that record Inductor's estimates of a graph's peak memory, in each order that it considers."""

import logging
from collections.abc import Callable
from typing import Any

from torch._inductor import config, memory
from torch._inductor.virtualized import V
from torch.utils._ordered_set import OrderedSet

from raycompile.compilation import context
from raycompile.report import activity
from raycompile.report.write_recording import recorder
from raycompile.torch_api.hook import Hook

log = logging.getLogger(__name__)


def _is_recorded() -> bool:
    return recorder.is_on and (compilation := context.current()) is not None and not compilation.is_timing


def _signpost(original: Callable[..., Any], category: str, name: str, parameters: dict[str, Any]) -> Any:
    if "orm" in parameters and _is_recorded():
        peaks = {
            method.removeprefix("topological_sort_").replace("baseline", "original"): int(peak)
            for method, peak in parameters["orm"].items()
        }
        recorder.add(
            "memory", activity.current_step(), bytes=peaks, is_reordered=config.reorder_for_peak_memory
        )
    return original(category, name, parameters)


def _schedule(original: Callable[..., None], scheduler: Any, *args: object, **kwargs: object) -> None:
    original(scheduler, *args, **kwargs)
    if _is_recorded():
        estimate_if_not_reordered(scheduler)


def estimate_if_not_reordered(scheduler: Any) -> None:
    """With reordering off, we have the estimates made all the same, and drop the order."""
    if not config.reorder_for_peak_memory:
        try:
            ends = OrderedSet(V.graph.graph_inputs), OrderedSet(V.graph.get_output_names())
            memory.reorder_for_peak_memory(
                scheduler.nodes, scheduler.name_to_buf, scheduler.name_to_fused_node, *ends
            )
        except Exception:
            log.debug("cannot estimate peak memory", exc_info=True)


HOOKS = [
    Hook("torch._inductor.memory:signpost_event", ("category", "name", "parameters"), _signpost),
    Hook("torch._inductor.scheduler:Scheduler.__init__", ("self", "nodes"), _schedule),
]
