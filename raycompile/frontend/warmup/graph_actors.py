"""Tells the warm-up how large the graph that Dynamo is tracing has become."""

from collections.abc import Callable
from typing import Any

from raycompile.frontend.warmup.moments import GRAPH_ACTORS_AT, tracing
from raycompile.torch_api.hook import Hook


def _create_node(original: Callable[..., Any], tracer: Any, *args: object, **kwargs: object) -> Any:
    if (nodes := len(tracer.graph.nodes)) in GRAPH_ACTORS_AT and (warmup := tracing.get()) is not None:
        warmup.as_the_graph_grows(nodes)
    return original(tracer, *args, **kwargs)


HOOKS = [Hook("torch._dynamo.output_graph:SubgraphTracer.create_node", ("self",), _create_node)]
