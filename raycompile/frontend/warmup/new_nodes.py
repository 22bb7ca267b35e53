"""Tells the warm-up how the graph that Dynamo is tracing grows."""

from collections.abc import Callable
from typing import Any

from raycompile.frontend.warmup.moments import GRAPH_ACTORS_AT, tracing
from raycompile.torch_api.hook import Hook


def _create_node(original: Callable[..., Any], tracer: Any, *args: object, **kwargs: object) -> Any:
    if (warmup := tracing.get()) is not None:
        if nodes := len(tracer.graph.nodes):
            warmup.after_a_step(next(iter(reversed(tracer.graph.nodes))))
        if nodes in GRAPH_ACTORS_AT:
            warmup.as_the_graph_grows(nodes)
        if warmup.first_layers is not None and warmup.first_layers.has_work(nodes):
            warmup.after_the_first_layers(tracer)
    return original(tracer, *args, **kwargs)


HOOKS = [Hook("torch._dynamo.output_graph:SubgraphTracer.create_node", ("self",), _create_node)]
