"""Has graph actors import torch while Dynamo traces, once the graph is seen to be large."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import config

from raycompile.frontend.warmup.requests import Warmup, tracing
from raycompile.graph import placement
from raycompile.graph.remote import actors_toolchain
from raycompile.torch_api.hook import Hook

log = logging.getLogger(__name__)

# By the number of nodes so far. A graph in pieces has four or more distinct ones, and two jobs for each.
_ACTORS_AT = {128: 4, 256: 8}
_ACTORS_IF_ALWAYS_CUT = 8


def _create_node(original: Callable[..., Any], tracer: Any, *args: object, **kwargs: object) -> Any:
    if (count := _ACTORS_AT.get(len(tracer.graph.nodes))) and (warmup := tracing.get()) is not None:
        try:
            _start(warmup, count)
        except Exception as error:
            log.debug("starting no graph actor early: %r", error)
    return original(tracer, *args, **kwargs)


def _start(warmup: Warmup, count: int) -> None:
    if not warmup.compilation.is_serial:
        with config.patch(warmup.options):
            placement.check_process(warmup.compilation)
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        if warmup.compilation.settings.pieces == "on":
            count = _ACTORS_IF_ALWAYS_CUT
        warmup.start_workers(actors_toolchain.describe(gpu), count=count)


HOOKS = [Hook("torch._dynamo.output_graph:SubgraphTracer.create_node", ("self",), _create_node)]
