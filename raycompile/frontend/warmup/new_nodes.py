"""Tells the warm-up of each node that Dynamo adds to the graph that it is tracing."""

from collections.abc import Callable
from typing import Any

from raycompile.frontend.warmup.moments import GRAPH_ACTORS_AT, tracing
from raycompile.torch_api.hook import Hook


def _create_node(original: Callable[..., Any], tracer: Any, *args: object, **kwargs: object) -> Any:
    if (warmup := tracing.get()) is not None:
        if (nodes := len(tracer.graph.nodes)) in GRAPH_ACTORS_AT:
            warmup.as_the_graph_grows(nodes)
        if warmup.first_layers is not None and warmup.first_layers.has_work(nodes):
            warmup.after_the_first_layers(tracer)
    return original(tracer, *args, **kwargs)


def _run_node(
    original: Callable[..., Any],
    tracer: Any,
    node: Any,
    args: Any,
    kwargs: Any,
    *rest: object,
    **named: object,
) -> Any:
    result = original(tracer, node, args, kwargs, *rest, **named)
    if (warmup := tracing.get()) is not None:
        warmup.after_a_call(node.target, args, kwargs, result)
    return result


HOOKS = [
    Hook("torch._dynamo.output_graph:SubgraphTracer.create_node", ("self",), _create_node),
    Hook("torch._dynamo.utils:run_node", ("tracer", "node", "args", "kwargs"), _run_node),
]
