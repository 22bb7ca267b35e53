"""Dynamo's graph as a list of steps, and the values that flow between them.

A *cut* is a position in that list: cut 5 falls between steps 4 and 5. A value *crosses* a cut if it is
made before the cut and read after it. A step that returns its argument, as ``x += y`` does, makes no value.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from raycompile.torch_api.traits import plain_tensors


class LeaveWholeError(Exception):
    """This graph is not to be cut."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


class Flow:
    def __init__(self, module: GraphModule, example_inputs: Sequence[object]) -> None:
        self.module = module
        nodes = list(module.graph.nodes)

        self.inputs: dict[Node, object] = dict(
            zip((node for node in nodes if node.op == "placeholder"), example_inputs, strict=True)
        )
        """Each input of the graph, with the example that Dynamo gave to the backend."""

        self.steps = [node for node in nodes if node.op.startswith("call_")]
        self.position = {node: index for index, node in enumerate(self.steps)}

        self._returned: dict[Node, Node] = {}
        for step in self.steps:
            if isinstance(value := value_of(step), torch.Tensor) and not _is_higher_order(step):
                for argument in (it for it in step.all_input_nodes if value_of(it) is value):
                    self._returned[step] = self.maker(argument)

        self.values = [step for step in self.steps if step not in self._returned]
        """The steps that make a value."""

        self.results = set(map(self.maker, module.graph.output_node().all_input_nodes))

        self.last_read: dict[Node, int] = {}
        """The position of the last step that reads each value."""

        for index, step in enumerate(self.steps):
            self.last_read.update(dict.fromkeys(map(self.maker, step.all_input_nodes), index))

        self.storages = {node: storages_of(value_of(node)) for node in (*self.inputs, *self.values)}

        self.may_train = any(isinstance(it, torch.Tensor) and it.requires_grad for it in example_inputs) and (
            torch.is_grad_enabled() or any(name_of(step) == "_set_grad_enabled" for step in self.steps)
        )

    def maker(self, node: Node) -> Node:
        """The input or step that first gave this node's value."""
        return self._returned.get(node, node)

    def crossed_by(self, step: Node) -> range:
        """The cuts that this step's value crosses."""
        return range(self.position[step] + 1, self.last_read.get(step, 0) + 1)


def _is_higher_order(step: Node) -> bool:
    """Such as an ``autograd.Function``, whose gradient counts although it returns its argument."""
    return isinstance(step.target, torch._ops.HigherOrderOperator)


def value_of(node: Node) -> Any:
    """The fake tensor, symbol or other value that Dynamo found for a node. None if it recorded none."""
    return node.meta.get("example_value")


def name_of(step: Node) -> str:
    """The function's or method's own name, which is the same however the user reached it."""
    if isinstance(step.target, torch._ops.OpOverload):
        return str(step.target.overloadpacket.__name__)
    return step.target if isinstance(step.target, str) else getattr(step.target, "__name__", "")


def leaves(value: object) -> Iterator[object]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, dict):
        yield from leaves(list(value.values()))
    else:
        yield value


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """The plain tensors in a value. Those of a subclass such as DTensor stand for it."""
    return (tensor for leaf in leaves(value) for tensor in plain_tensors(leaf))


def storages_of(value: object) -> set[int]:
    return {_unwrapped(it).untyped_storage()._cdata for it in tensors_in(value) if it.layout == torch.strided}


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Inside ``vmap`` or ``grad``, a tensor is a wrapper with no storage of its own."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def parts_of(subclass: torch.Tensor) -> dict[str, object]:
    return {name: getattr(subclass, name) for name in subclass.__tensor_flatten__()[0]}


def attribute_of(node: Node) -> object:
    """What a ``get_attr`` node reads: a subgraph, or a constant."""
    return torch.fx.graph_module._get_attr(node.graph.owning_module, node.target)


def with_subgraphs(step: Node) -> Iterator[Node]:
    """This step, and the steps of any graph that it runs, such as a checkpointed block."""
    yield step
    for argument in step.all_input_nodes:
        if argument.op == "get_attr" and isinstance(subgraph := attribute_of(argument), GraphModule):
            for inner in subgraph.graph.nodes:
                if inner.op.startswith("call_"):
                    yield from with_subgraphs(inner)
