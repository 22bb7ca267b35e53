"""When two pieces are the same: in every operator, constant, subgraph and property of an input.

Names do not count. What cannot be compared by value is compared by identity, so in doubt pieces differ.
These keys hold only within one graph. In the store, a piece has the key of any other graph.
"""

import dataclasses
import enum
import functools
from types import FunctionType

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from raycompile.cut.flow import Flow, attribute_of, name_of, parts_of, value_of
from raycompile.cut.split import Segment, is_static
from raycompile.graph.caching.fingerprint import closure_of

_PLAIN = {type(None), type(...), bool, int, float, complex, str, bytes}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLACEMENTS = {"Shard", "Replicate", "Partial"}
_ALIGNMENT = 16  # Inductor assumes this of an input, if the example has it.
_DEEPEST = 16

# What Dynamo notes on a node or a subgraph only to say where it came from. All else is in the key.
_PROVENANCE = {
    *("example_value", "stack_trace", "nn_module_stack", "source_fn_stack", "seq_nr", "creation_timestamp"),
    *("grapharg", "tensor_dict", "from_node", "dynamo_compile_id", "dynamo_flat_name_to_original_fqn"),
}


class _Identity:
    """Equal only for the very same object. It keeps that alive, so that no other can get its ``id``."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


class Keys:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._numbers: dict[object, int] = {}
        self._arguments: dict[Node, list[Node]] = {}
        self._inputs: dict[Node, int] = {}

        self.tokens = [self._token(step) for step in flow.steps]
        """A number for each step. Steps have the same if they differ only in which values they read."""

    def of_segment(self, segment: Segment) -> object:
        numbers = {node: index for index, node in enumerate(segment.inputs)}
        steps = self._flow.steps[segment.start : segment.end]
        for node in (*segment.entry.autocasts, *steps):
            numbers[node] = len(numbers)

        def number(node: Node) -> int:
            return numbers[node if node in numbers else self._flow.maker(node)]

        return (
            tuple(self.tokens[self._flow.position[step]] for step in segment.entry.autocasts),
            (segment.entry.is_grad_enabled, segment.linking, tuple(map(number, segment.copied))),
            tuple(map(self._input, segment.inputs)),
            tuple(self.tokens[segment.start : segment.end]),
            tuple(number(argument) for step in steps for argument in self._arguments[step]),
            tuple((number(output.node), output.is_hidden) for output in segment.outputs),
        )

    def _number(self, description: object) -> int:
        return self._numbers.setdefault(description, len(self._numbers))

    def _input(self, node: Node) -> int:
        if node not in self._inputs:
            # Dynamo's fake tensor shows an input as the graph leaves it, and the example as it comes in.
            example = self._flow.inputs.get(node, value := value_of(node))
            if isinstance(example, torch.Tensor):
                kind = isinstance(example, torch.nn.Parameter)
                self._inputs[node] = self._number(
                    (kind, example.requires_grad, is_static(node), _form(value))
                )
            else:
                self._inputs[node] = self._number(_constant(example))
        return self._inputs[node]

    def _token(self, node: Node) -> int:
        """Also notes the values that the node reads, in the order of its arguments."""
        self._arguments[node] = read = []

        def argument(value: object) -> object:
            if isinstance(value, Node):
                if value.op == "get_attr":
                    return "attribute", self._attribute(attribute_of(value))
                read.append(value)
                return "value"
            if isinstance(value, (tuple, list)):
                return type(value), tuple(map(argument, value))
            if isinstance(value, dict):
                return dict, tuple((_constant(name), argument(it)) for name, it in value.items())
            if isinstance(value, slice):
                return slice, argument((value.start, value.stop, value.step))
            return _constant(value)

        kwargs = dict(node.kwargs)
        if name_of(node) == "triton_kernel_wrapper_mutation":  # Each call has its own entry in this table.
            kwargs["constant_args_idx"] = kernel_side_table.get_constant_args(kwargs["constant_args_idx"])
        target = _constant(node.target) if node.op.startswith("call_") else None
        arguments = () if node.op == "placeholder" else (argument(node.args), argument(kwargs))
        return self._number((node.op, target, arguments, _notes(node.meta), _form(value_of(node))))

    def _attribute(self, value: object) -> object:
        if not isinstance(value, GraphModule):
            return _constant(value)
        nodes = [node for node in value.graph.nodes if node.op != "get_attr"]
        if any(node.op == "call_module" for node in nodes):
            return _Identity(value)
        numbers = {node: index for index, node in enumerate(nodes)}
        steps = tuple((self._token(node), *map(numbers.get, self._arguments[node])) for node in nodes)
        return self._number((steps, _notes(value.meta)))


def _notes(meta: dict[str, object]) -> object:
    return tuple((name, _constant(value)) for name, value in meta.items() if name not in _PROVENANCE)


def _form(value: object) -> object:
    """All that is known at compile time of a value that is computed at run time."""
    if isinstance(value, (tuple, list)):
        return type(value), tuple(map(_form, value))
    if not isinstance(value, torch.Tensor):
        return _constant(value)
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
        return "wrapped", _form(torch._C._functorch.get_unwrapped(value))
    offset = value.storage_offset() * value.element_size()
    form: tuple[object, ...] = (
        *(type(value), value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg()),
        tuple(map(_size, (*value.shape, *value.stride()))),
        offset % _ALIGNMENT if isinstance(offset, int) else _size(offset),
    )
    if not is_traceable_wrapper_subclass(value):
        return form
    parts = tuple(_form(part) for part in parts_of(value).values() if isinstance(part, torch.Tensor))
    if type(value).__name__ == "DTensor":
        return form, parts, _constant(value.placements), value.device_mesh
    return form, parts, _constant(value.__tensor_flatten__()[1])


def _size(size: int | torch.SymInt) -> object:
    return size if isinstance(size, int) else size.node.expr


def _constant(value: object, depth: int = 0) -> object:
    """``repr`` tells 0.0 from -0.0, and the type 1 from 1.0 and True."""
    kind = type(value)
    if kind in _PLAIN or (kind.__name__ in _PLACEMENTS and kind.__module__.startswith("torch.")):
        return kind, repr(value)
    if isinstance(value, _SYMBOLS):
        return kind, value.node.expr
    if isinstance(value, enum.Enum):
        return value
    if kind.__name__ == "DeviceMesh" and kind.__module__.startswith("torch."):  # Each `mesh["tp"]` is new.
        return value, tuple(value._dim_group_names)  # type: ignore[attr-defined]
    if depth < _DEEPEST and (parts := _parts(value)) is not None:
        return kind, tuple(_constant(part, depth + 1) for part in parts)
    return _Identity(value)


def _parts(value: object) -> tuple[object, ...] | None:
    """Dynamo makes a new closure for each call of some DTensor methods, and HF a partial for each layer."""
    if type(value) in (tuple, list, torch.Size, torch.fx.immutable_collections.immutable_list):
        return tuple(value)  # type: ignore[arg-type]
    if type(value) in (dict, torch.fx.immutable_collections.immutable_dict):
        return tuple(value.items())  # type: ignore[attr-defined]
    if isinstance(value, tuple) and hasattr(value, "_fields") and not hasattr(value, "__dict__"):
        return tuple(value)
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
        return tuple(vars(value).items())
    if type(value) is functools.partial and not vars(value):
        return value.func, value.args, value.keywords
    if type(value) is FunctionType and value.__closure__ and value.__module__.startswith("torch."):
        return value.__code__, value.__defaults__, value.__kwdefaults__, *closure_of(value)
    return None
