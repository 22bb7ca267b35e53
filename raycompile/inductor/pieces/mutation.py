"""Which cuts would come between a tensor and a later write to it.

An earlier piece may have saved that tensor for its backward pass, and two inputs of a later piece may be
views of it. AOTAutograd can only deal with either if it sees the whole.
"""

from collections.abc import Iterator

import torch
from torch.fx import Node

from raycompile.inductor.pieces.flow import (
    Flow,
    LeaveWholeError,
    leaves,
    name_of,
    tensors_in,
    value_of,
    with_subgraphs,
)

_IN_PLACE_OPERATORS = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}
_NOT_IN_PLACE = {"and_", "or_", "not_", "is_"}


def forbidden_cuts(flow: Flow) -> Iterator[range]:
    storages = {node: storages_of(value_of(node)) for node in (*flow.inputs, *flow.steps)}
    last_write = _last_writes(flow, storages)
    input_of: dict[int, Node] = {}
    for node in flow.inputs:
        for storage in storages[node] & last_write.keys():
            if input_of.setdefault(storage, node) is not node:
                raise LeaveWholeError("aliased_inputs_are_mutated")
    last_use = dict(last_write)
    for node, own in storages.items():
        for storage in own & last_write.keys():
            last_use[storage] = max(last_use[storage], flow.last_read.get(node, 0))
    for node, own in storages.items():
        for storage in own & last_write.keys():
            if node in flow.position:
                alive_until = len(flow.steps) if node in flow.results else flow.last_read.get(node, 0)
                yield range(flow.position[node] + 1, min(alive_until, last_write[storage]) + 1)
            elif flow.may_train:  # Otherwise nothing is saved, and pieces write to an input in their order.
                first_read = min(flow.position.get(user, len(flow.steps)) for user in node.users or [node])
                # A piece after the last write might save it too, and the next call would write to that.
                yield range(first_read + 1, last_use[storage] + 1)


def _last_writes(flow: Flow, storages: dict[Node, set[int]]) -> dict[int, int]:
    """By storage: the position of the last step that may write to it."""
    changed = _changed_storages(flow, storages)
    last_write: dict[int, int] = {}
    for position, step in enumerate(flow.steps):
        for inner in with_subgraphs(step):
            for target in _written_by(inner, changed):
                last_write.update(dict.fromkeys(storages_of(value_of(target)), position))
    # If a tensor has changed in a way that we do not know, any step that reads it may have done that.
    unexplained = changed - last_write.keys()
    for node, own in storages.items():
        for storage in own & unexplained:
            last_write[storage] = max(last_write.get(storage, 0), flow.last_read.get(node, 0))
    return last_write


def _written_by(step: Node, changed: set[int]) -> list[Node]:
    name, result = name_of(step), value_of(step)
    if name == "triton_kernel_wrapper_mutation" or _has_mutable_schema(step.target):
        return list(step.all_input_nodes)
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_IN_PLACE
    is_in_place |= name.strip("_") in _IN_PLACE_OPERATORS
    targets = [*leaves(step.args[:1] if is_in_place else ()), *leaves(step.kwargs.get("out"))]
    if changed and _is_users_function(step):
        targets += [
            argument for argument in step.all_input_nodes if changed & storages_of(value_of(argument))
        ]
    if changed and changed & storages_of(result):
        # Such as ``relu(x, inplace=True)``, which returns its argument.
        targets += [argument for argument in step.all_input_nodes if value_of(argument) is result]
    return [target for target in targets if isinstance(target, Node)]


def _is_users_function(step: Node) -> bool:
    """``allow_in_graph`` makes such a step. Neither its name nor a schema says what it writes to."""
    package = (getattr(step.target, "__module__", None) or "").partition(".")[0]
    return step.op == "call_function" and package not in ("torch", "_operator", "builtins", "math")


def _has_mutable_schema(target: object) -> bool:
    """ATen's own operators go by their names, which tell which argument they write to."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(_has_mutable_schema(getattr(target, overload)) for overload in target.overloads())
    return (
        isinstance(target, torch._ops.OpOverload) and target.namespace != "aten" and target._schema.is_mutable
    )


def _changed_storages(flow: Flow, storages: dict[Node, set[int]]) -> set[int]:
    """Dynamo really ran each step on fake tensors, so their version counters show what was written to."""
    changed: set[int] = set()
    of_inputs: set[int] = set()
    for node, own in storages.items():
        tensors = [
            it for it in leaves(value_of(node)) if isinstance(it, torch.Tensor) and not it.is_inference()
        ]
        if node in flow.inputs:
            # Pointing a fake input at the storage of an earlier one counts as a write.
            at_start = int(own <= of_inputs and not any(it._is_view() for it in tensors))
            changed |= storages_of([it for it in tensors if it._version > at_start])
            of_inputs |= own
        else:  # A view of an input shares that input's counter.
            changed |= storages_of([it for it in tensors if it._version]) - of_inputs
    return changed


def storages_of(value: object) -> set[int]:
    return {_unwrapped(tensor).untyped_storage()._cdata for tensor in tensors_in(value)}


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Inside ``vmap`` or ``grad``, a tensor is a wrapper with no storage of its own."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
