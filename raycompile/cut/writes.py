"""Where a graph seems to write to its tensors, and which values share memory.

A piece may write to a value from an earlier piece only if it has a copy of its own. That is the same program
only if nothing else can see the original.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.fx import Node

from raycompile.cut.flow import Flow, leaves, name_of, storages_of, value_of, with_subgraphs

_IN_PLACE_OPERATORS = {
    *("setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "imatmul"),
    *("iand", "ior", "ixor", "ilshift", "irshift"),
}
_NOT_IN_PLACE = {"and_", "or_", "not_", "is_"}
_MAY_RETURN_THEIR_ARGUMENT = {"to", "contiguous", "float", "type_as", "dropout"}
_UNINITIALIZED = {"empty", "empty_like", "empty_strided", "new_empty"}


class Writes:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._positions = _write_positions(flow)

        self._sharers: dict[int, list[Node]] = defaultdict(list)
        for node, storages in flow.storages.items():
            for storage in storages:
                self._sharers[storage].append(node)

    def is_written(self, value: Node, start: int, end: int) -> bool:
        positions = (it for storage in self._flow.storages[value] for it in self._positions.get(storage, ()))
        return any(start <= it < end for it in positions)

    def is_only_view(self, value: Node, cut: int) -> bool:
        """Whether nothing else that is made before the cut can show the value's memory after it."""
        sharers = (it for storage in self._flow.storages[value] for it in self._sharers[storage])
        return not any(cut in self._visible_at(it) for it in sharers if it is not value)

    def doomed_cuts(self) -> Iterator[range]:
        """Those that would come between a view and a write to its memory, or a result that shares it.

        Nor is a scratch buffer to be parted from its writes: each piece would copy what it then overwrites.
        """
        for storage, sharers in self._sharers.items():
            last_write = max(self._positions.get(storage, ()), default=-1)
            if sharers[0] in self._flow.position and name_of(sharers[0]) in _UNINITIALIZED:
                yield range(self._flow.position[sharers[0]] + 1, last_write + 1)
            for one, other in itertools.combinations(sharers if last_write >= 0 else (), 2):
                first, second = self._visible_at(one), self._visible_at(other)
                yield range(max(first.start, second.start, 1), min(first.stop, second.stop, last_write + 1))
            if results := [self._flow.position.get(it, -1) for it in sharers if it in self._flow.results]:
                for crossed in (self._flow.crossed_by(it) for it in sharers if it in self._flow.position):
                    yield range(crossed.start, min(crossed.stop, max(results) + 1))

    def _visible_at(self, node: Node) -> range:
        if node in self._flow.inputs or node in self._flow.results:
            return range(self._flow.position.get(node, -1) + 1, len(self._flow.steps) + 1)
        return self._flow.crossed_by(node)


def _write_positions(flow: Flow) -> dict[int, list[int]]:
    """By storage: the steps that seem to write to it."""
    changed = _changed_storages(flow)
    positions: dict[int, list[int]] = defaultdict(list)
    for position, step in enumerate(flow.steps):
        for inner in with_subgraphs(step):
            for storage in storages_of(list(map(value_of, _written_by(inner, changed)))):
                positions[storage].append(position)
    # If a tensor has changed in a way that we do not know, any step that reads it may have done that.
    unexplained = changed - positions.keys()
    for position, step in enumerate(flow.steps if unexplained else ()):
        for storage in storages_of(list(map(value_of, step.all_input_nodes))) & unexplained:
            positions[storage].append(position)
    return positions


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
    if step.kwargs.get("inplace") or (
        changed and name not in _MAY_RETURN_THEIR_ARGUMENT and changed & storages_of(result)
    ):
        # Such as ``relu(x, True)``, which returns its argument.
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


def _changed_storages(flow: Flow) -> set[int]:
    """Dynamo really ran each step on fake tensors, so their version counters show what was written to."""
    changed: set[int] = set()
    of_inputs: set[int] = set()
    for node, own in flow.storages.items():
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
