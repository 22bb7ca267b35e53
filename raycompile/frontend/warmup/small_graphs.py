"""A small GPU graph compiles in about a second, so it waits for no cluster to start."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._triton import has_triton_package

from raycompile.compilation.compilation import Compilation
from raycompile.torch_api.traits import tunes_widely, uses_gpu

log = logging.getLogger(__name__)

_MOST_NODES = 32


def _is_small(graph: GraphModule, inputs: Sequence[Any]) -> bool:
    """One higher-order operator, such as flex attention, can take as long as a whole model."""
    nodes = graph.graph.nodes
    return (
        len(nodes) <= _MOST_NODES
        and not any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in nodes)
        and uses_gpu(inputs)
    )


def prepare(
    compilation: Compilation, graph: GraphModule, inputs: Sequence[Any], options: dict[str, object]
) -> None:
    """This is only a hint, so it never raises."""
    settings = compilation.settings
    if compilation.is_serial or settings.worker_wait_s or settings.on_miss == "raise":
        return
    try:
        if not _is_small(graph, inputs):
            return
        with torch._inductor.config.patch(options):
            compilation.store.waits_for_start = tunes_widely()
        if not compilation.store.waits_for_start and settings.fallback and has_triton_package():
            from raycompile.kernels import triton_jobs

            compilation.builds.client.prepare_local_builders(triton_jobs.toolchain())
    except Exception:
        log.debug("cannot get builders ready", exc_info=True)
