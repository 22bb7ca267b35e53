"""Joins compiled pieces into one function that takes and returns what Dynamo's graph does."""

import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from raycompile.inductor.core.tasks import Compiled
from raycompile.inductor.pieces import layouts
from raycompile.inductor.pieces.flow import Flow, value_of
from raycompile.inductor.pieces.split import Segment


def stitch(flow: Flow, calls: Sequence[tuple[Segment, Compiled]]) -> Compiled:
    """The result is straight Python, which lets go of each value after its last use."""
    graph = Graph()
    values = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(flow.inputs)}
    checked: dict[Node, Node] = {}
    for segment, compiled in calls:
        for node in segment.inputs:
            if node not in checked:
                checked[node] = values[node] if node in flow.inputs else _in_layout(graph, node, values[node])
        outputs = graph.call_function(_named(compiled), tuple(checked[node] for node in segment.inputs))
        for index, node in enumerate(segment.outputs):
            values[node] = graph.call_function(operator.getitem, (outputs, index))
    graph.output(torch.fx.map_arg(flow.module.graph.output_node().args[0], values.__getitem__))
    return GraphModule({}, graph).forward  # type: ignore[no-any-return]


def _in_layout(graph: Graph, step: Node, value: Node) -> Node:
    if not isinstance(example := value_of(step), torch.Tensor):
        return value
    if (layout := layouts.layout_of(example)) is None:
        return value  # Only a view of an input may cross with gaps, and its strides are certain.
    if layout.is_contiguous:
        return graph.call_function(layouts.in_contiguous_layout, (value,))
    return graph.call_function(layouts.in_layout, (value, *layout))


def _named(compiled: Compiled) -> Compiled:
    """FX refers to a function of torch's by its name, and AOTAutograd's results are all named alike."""

    def piece(*inputs: object) -> Sequence[object]:
        return compiled(*inputs)

    return piece
