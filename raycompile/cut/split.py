"""Makes a graph of its own from a stretch of steps, which AOTAutograd takes as it would one of Dynamo's."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from raycompile.cut.flow import Flow, attribute_of, leaves, parts_of, tensors_in, value_of
from raycompile.cut.images import Images
from raycompile.cut.layouts import crossing_strides, layout_of
from raycompile.cut.modes import Modes
from raycompile.cut.writes import Writes
from raycompile.graph.request import Linking, Request


class Output(NamedTuple):
    node: Node

    is_hidden: bool
    """It is a view, for later pieces, that AOTAutograd is to take for a tensor of its own.

    Otherwise the piece's backward graph would take no gradient for it.
    """


@dataclass(frozen=True)
class Segment:
    """The steps between two cuts. Segments with the same key are uses of one *piece*."""

    start: int
    end: int

    inputs: tuple[Node, ...]
    outputs: tuple[Output, ...]

    copied: tuple[Node, ...]
    """The inputs from earlier pieces that it writes to. It works on copies, which take their place."""

    entry: Modes
    exit: Modes
    linking: Linking


class Splitter:
    def __init__(self, flow: Flow, modes_at: list[Modes], writes: Writes) -> None:
        self._flow, self._modes_at, self._writes = flow, modes_at, writes
        has_subclasses = any(is_traceable_wrapper_subclass(value_of(it)) for it in flow.storages)
        self._images = Images(flow)
        self._lays_out_images = not has_subclasses

    def segment(self, start: int, end: int) -> Segment:
        flow, entry, exit_ = self._flow, self._modes_at[start], self._modes_at[end]
        steps = flow.steps[start:end]
        read = dict.fromkeys(flow.maker(argument) for step in steps for argument in step.all_input_nodes)
        inputs = [
            node
            for node in read
            if node.op != "get_attr" and flow.position.get(node, -1) < start and node not in entry.autocasts
        ]
        inputs = list(dict.fromkeys([*_symbols_for(flow, inputs), *inputs]))
        copied = [node for node in inputs if self._needs_copy(node, start, end)]
        made = (it for it in (*copied, *steps) if flow.maker(it) is it and it not in exit_.autocasts)
        outputs = self._outputs(
            [it for it in made if it in flow.results or flow.last_read.get(it, 0) >= end], inputs, copied, end
        )
        crossing = [index for index, node in enumerate(inputs) if node in flow.position]
        linking = Linking(
            tuple(index for index in crossing if isinstance(value_of(inputs[index]), torch.Tensor)),
            tuple(index for index in crossing if self.is_image(inputs[index])),
            tuple(index for index, output in enumerate(outputs) if self.is_image(output.node)),
            self._images.prefers_channels_last,
        )
        return Segment(start, end, tuple(inputs), tuple(outputs), tuple(copied), entry, exit_, linking)

    def is_image(self, node: Node) -> bool:
        return self._lays_out_images and node not in self._flow.results and node in self._images

    def _needs_copy(self, node: Node, start: int, end: int) -> bool:
        if node in self._flow.inputs or not self._writes.is_written(node, start, end):
            return False
        layout = layout_of(value_of(node))
        return layout is not None and not layout.broadcast and self._writes.is_only_view(node, start)

    def _outputs(self, values: list[Node], inputs: list[Node], copied: list[Node], end: int) -> list[Output]:
        """A result that is hidden for later pieces is also given as it is."""
        flow, outputs = self._flow, []
        others = (it for it in inputs if it not in copied)
        sharers = Counter(storage for node in (*values, *others) for storage in flow.storages[node])
        for node in values:
            is_view = any(sharers[storage] > 1 for storage in flow.storages[node])
            is_hidden = is_view and flow.last_read.get(node, 0) >= end
            if node in flow.results or not is_hidden:
                outputs.append(Output(node, False))
            if is_hidden:
                outputs.append(Output(node, True))
        return outputs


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


def request(name: str, flow: Flow, segment: Segment, fake_mode: FakeTensorMode) -> Request:
    """``fake_mode`` is the one that is to trace the piece."""
    with fake_mode, torch.inference_mode(False):
        inputs = example_inputs(flow, segment)
    return Request(name, extract(flow, segment), inputs)


def extract(flow: Flow, segment: Segment) -> GraphModule:
    """Its names say nothing of the layer that it came from, so a model of another depth finds it cached.

    It leaves the thread in the modes that it was called in.
    """
    graph = Graph()
    copies: dict[Node, Node] = {}
    attributes: dict[str, object] = {}
    is_grad_enabled = torch.is_grad_enabled()

    def set_grad_enabled(wanted: bool) -> None:
        nonlocal is_grad_enabled
        if wanted != is_grad_enabled:
            graph.call_function(torch._C._set_grad_enabled, (is_grad_enabled := wanted,))

    def copy_of(node: Node) -> Node:
        if node.op == "get_attr" and node not in copies:
            attributes[name := f"attribute_{len(attributes)}"] = attribute_of(node)
            copies[node] = graph.get_attr(name)
            copies[node].meta = dict(node.meta)
        return copies[node if node in copies else flow.maker(node)]

    def passed_on(node: Node, operator: object, *args: object) -> Node:
        """Its gradient must flow, whichever mode the steps around the cut are in."""
        set_grad_enabled(is_grad_enabled or value_of(node).requires_grad)
        new = graph.call_function(operator, (copies[node], *args))
        new.meta["example_value"] = value_of(node)
        return new

    def hidden(node: Node) -> Node:
        if layout_of(value_of(node)) is None:
            return passed_on(node, torch.clone)
        return passed_on(node, torch.ops.aten._unsafe_view, graph.call_method("size", (copies[node],)))

    for index, node in enumerate(segment.inputs):
        # AOTAutograd's key knows which inputs are static only by their names.
        name = f"{'static' if is_static(node) else 'input'}_{index}"
        is_size = isinstance(flow.inputs.get(node), torch.SymInt)
        copies[node] = copy = graph.placeholder(name, torch.SymInt if is_size else None)
        copy.meta = dict(node.meta) if node in flow.inputs else {"example_value": value_of(node)}
        copy._dynamo_source = None
    for node in segment.copied:
        copies[node] = passed_on(node, torch.clone)
    set_grad_enabled(segment.entry.is_grad_enabled)
    for step in (*segment.entry.autocasts, *flow.steps[segment.start : segment.end]):
        args, kwargs = torch.fx.map_arg((step.args, step.kwargs), copy_of)
        copies[step] = graph.create_node(step.op, step.target, args, kwargs, type_expr=step.type)
        copies[step].meta = dict(step.meta)
    for entered in reversed(segment.exit.autocasts):
        graph.call_function(torch.amp.autocast_mode._exit_autocast, (copies[entered],))
    is_grad_enabled = segment.exit.is_grad_enabled
    outputs = tuple(hidden(it.node) if it.is_hidden else copies[it.node] for it in segment.outputs)
    set_grad_enabled(torch.is_grad_enabled())
    graph.output(outputs)

    module = GraphModule(attributes, graph)
    module.meta.update(flow.module.meta)
    segment.linking.attach(module)
    # With this, AOTAutograd reads the static inputs off the placeholders. Constant tensors have no source.
    if not any(isinstance(it, torch.Tensor) for it in attributes.values()):
        module._param_name_to_source = {}
    return module


def example_inputs(flow: Flow, segment: Segment) -> list[object]:
    """The graph's own inputs are as Dynamo gave them. Call this in the fake mode that traces the piece."""
    return [flow.inputs[it] if it in flow.inputs else _made_earlier(value_of(it)) for it in segment.inputs]


def _made_earlier(value: object) -> object:
    """It is no leaf, so that a write to it is traced, and found by the checks, and does not raise."""
    if not isinstance(value, torch.Tensor):
        return value
    new = _new_like(value)
    with torch.enable_grad():
        return (
            torch._C._functions.DelayedError("made by an earlier piece", 1)(new.requires_grad_())
            if value.requires_grad
            else new
        )


def _new_like(value: Any) -> Any:
    """Dynamo's fake tensors belong to another fake mode, and carry earlier steps' autograd graph."""
    if is_traceable_wrapper_subclass(value):
        parts = {name: _new_like(part) for name, part in parts_of(value).items()}
        return type(value).__tensor_unflatten__(
            parts, value.__tensor_flatten__()[1], value.shape, value.stride()
        )
    if not isinstance(value, torch.Tensor):
        return value
    return torch.empty_strided(value.shape, crossing_strides(value), dtype=value.dtype, device=value.device)
