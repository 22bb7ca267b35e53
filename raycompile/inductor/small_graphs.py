"""A small GPU graph compiles in about a second, so it waits for no cluster to start."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._triton import has_triton_package

from raycompile.client import registry
from raycompile.inductor.graph_hooks import uses_gpu
from raycompile.inductor.session import Session

log = logging.getLogger(__name__)

_MOST_NODES = 32


def _is_small(graph: Any, inputs: Sequence[Any]) -> bool:
    """One higher-order operator, such as flex attention, can take as long as a whole model."""
    nodes = graph.graph.nodes
    return (
        len(nodes) <= _MOST_NODES
        and not any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in nodes)
        and uses_gpu(inputs)
    )


def prepare(session: Session, graph: Any, inputs: Sequence[Any], options: dict[str, Any]) -> None:
    """This is only a hint, so it never raises."""
    if session.is_serial or session.settings.patience_s or not session.settings.fallback:
        return
    try:
        if not _is_small(graph, inputs):
            return
        with torch._inductor.config.patch(options):
            session.is_small = not session.is_tuning_widely
        if session.is_small and has_triton_package():
            from raycompile.inductor import triton_jobs

            registry.client_for(session.settings.address).stand_by(triton_jobs.toolchain())
    except Exception:
        log.debug("cannot get builders ready", exc_info=True)
