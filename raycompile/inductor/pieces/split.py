"""Makes a graph of its own from a stretch of steps, which Inductor takes as it would one of Dynamo's."""

from dataclasses import dataclass

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from raycompile.inductor.pieces.flow import Flow, attribute_of, leaves, parts_of, tensors_in, value_of
from raycompile.inductor.pieces.modes import Modes


@dataclass(frozen=True)
class Segment:
    """The steps between two cuts. Segments with the same key are uses of one *piece*."""

    start: int
    end: int

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    entry: Modes
    exit: Modes

    grad_mode_afterwards: bool
    """The mode that the graph was called in. Only the last segment may leave another."""


def segment(flow: Flow, modes_at: list[Modes], start: int, end: int) -> Segment:
    steps, entry, exit_ = flow.steps[start:end], modes_at[start], modes_at[end]
    read = dict.fromkeys(argument for step in steps for argument in step.all_input_nodes)
    inputs = [
        node
        for node in read
        if node.op != "get_attr" and flow.position.get(node, -1) < start and node not in entry.autocasts
    ]
    outputs = [
        step
        for step in steps
        if (step in flow.results or flow.last_read.get(step, 0) >= end) and step not in exit_.autocasts
    ]
    inputs = list(dict.fromkeys([*_symbols_for(flow, inputs), *inputs]))
    afterwards = modes_at[end if end == len(flow.steps) else 0].is_grad_enabled
    return Segment(start, end, tuple(inputs), tuple(outputs), entry, exit_, afterwards)


def _symbols_for(flow: Flow, inputs: list[Node]) -> list[Node]:
    """Inductor cannot get ``s0`` back from a size of ``2 * s0``, and its caches guard only on such inputs."""
    symbols = {node: it.node.expr for node, it in flow.inputs.items() if isinstance(it, torch.SymInt)}
    if not symbols:
        return []
    values = [value_of(node) for node in inputs]
    sized = [it for it in leaves(values) if isinstance(it, (torch.Tensor, torch.SymInt))]
    needed = set(free_symbols([*sized, *tensors_in(values)]))
    return [node for node, symbol in symbols.items() if symbol in needed]


def is_static(node: Node) -> bool:
    """Whether CUDA graphs may rely on this input's address, as on a weight's."""
    return bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def extract(flow: Flow, segment: Segment) -> GraphModule:
    """Its names say nothing of the layer that it came from, so a model of another depth finds it cached."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    attributes: dict[str, object] = {}
    for index, node in enumerate(segment.inputs):
        # AOTAutograd's key knows which inputs are static only by their names.
        name = f"{'static' if is_static(node) else 'input'}_{index}"
        is_size = isinstance(flow.inputs.get(node), torch.SymInt)
        copies[node] = copy = graph.placeholder(name, torch.SymInt if is_size else None)
        copy.meta = dict(node.meta) if node in flow.inputs else {"example_value": value_of(node)}
        copy._dynamo_source = None

    def copy_of(node: Node) -> Node:
        if node not in copies:
            attributes[name := f"attribute_{len(attributes)}"] = attribute_of(node)
            copies[node] = graph.get_attr(name)
            copies[node].meta = dict(node.meta)
        return copies[node]

    if segment.entry.is_grad_enabled != torch.is_grad_enabled():
        graph.call_function(torch._C._set_grad_enabled, (segment.entry.is_grad_enabled,))
    for step in (*segment.entry.autocasts, *flow.steps[segment.start : segment.end]):
        args, kwargs = torch.fx.map_arg((step.args, step.kwargs), copy_of)
        copies[step] = graph.create_node(step.op, step.target, args, kwargs, type_expr=step.type)
        copies[step].meta = dict(step.meta)
    if segment.end < len(flow.steps):
        for entered in reversed(segment.exit.autocasts):
            graph.call_function(torch.amp.autocast_mode._exit_autocast, (copies[entered],))
    if segment.exit.is_grad_enabled != segment.grad_mode_afterwards:
        graph.call_function(torch._C._set_grad_enabled, (segment.grad_mode_afterwards,))
    graph.output(tuple(copies[output] for output in segment.outputs))

    module = GraphModule(attributes, graph)
    module.meta.update(flow.module.meta)
    # With this, AOTAutograd reads the static inputs off the placeholders. Constant tensors have no source.
    if not any(isinstance(it, torch.Tensor) for it in attributes.values()):
        module._param_name_to_source = {}
    return module


def example_inputs(flow: Flow, segment: Segment) -> list[object]:
    """The graph's own inputs are the real ones. Call this in the fake mode that will compile the piece."""
    return [flow.inputs[it] if it in flow.inputs else _new_like(value_of(it)) for it in segment.inputs]


def _new_like(value: object) -> object:
    """Dynamo's fake tensors belong to another fake mode, and carry earlier steps' autograd graph."""
    if not isinstance(value, torch.Tensor):
        return value
    if is_traceable_wrapper_subclass(value):
        parts = {name: _new_like(part) for name, part in parts_of(value).items()}
        context = value.__tensor_flatten__()[1]
        new = type(value).__tensor_unflatten__(parts, context, value.shape, value.stride())
    else:
        new = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
    return new.requires_grad_(value.requires_grad)
