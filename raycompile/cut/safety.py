"""Where a graph may be cut: what no traced piece could show, and what would surely fail its checks."""

import dataclasses
import itertools

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from raycompile.cut import modes
from raycompile.cut.flow import (
    Flow,
    LeaveWholeError,
    leaves,
    name_of,
    storages_of,
    tensors_in,
    value_of,
    with_subgraphs,
)
from raycompile.cut.layouts import layout_of
from raycompile.cut.writes import Writes
from raycompile.graph.caching.registered import COLLECTIVES
from raycompile.torch_api.traits import awaits_a_collective

# These see a tensor's storage or autograd's graph, which differ in a piece, and leave no trace in ATen's.
_LOOKS_BEHIND_VALUES = {
    *(
        "storage_offset",
        "untyped_storage",
        "data_ptr",
        "set_",
        "resize_",
        "resize_as_",
        "resize_storage_bytes_",
    ),
    *("_unsafe_set_version_counter", "grad", "backward", "accumulate_grad_", "register_hook", "retain_grad"),
}
_VALUES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_PURE_MODULES = {"_operator", "operator", "math", "builtins"}
_PURE_FUNCTIONS = {
    *("Size", "sym_int", "sym_float", "sym_max", "sym_min", "sym_not", "sym_ite", "sym_sum", "numel"),
    *("_assert", "_assert_async", "_check", "_check_is_size", "_log_api_usage_once", "FunctionCtx"),
    *("lazy_load_decompositions", "_backend_from_string", "get_device_capability"),
}
_STATEFUL_NAMESPACES = {"streams", "profiler", "mempool"}


def legal_cuts(flow: Flow, modes_at: list[modes.Modes], writes: Writes) -> list[bool]:
    """For each cut, whether it may be tried. Raises LeaveWholeError for a graph that must not be cut."""
    _check_whole(flow)
    of_inputs = storages_of(list(map(value_of, flow.inputs)))
    crossing = (step for step in flow.values if flow.crossed_by(step))
    forbidden = itertools.chain(
        (flow.crossed_by(step) for step in crossing if not _can_cross(step, of_inputs)), writes.doomed_cuts()
    )
    changes = [0] * (len(flow.steps) + 2)
    for cuts in filter(None, forbidden):
        changes[cuts.start] += 1
        changes[cuts.stop] -= 1
    counts = itertools.accumulate(changes)
    return [not count and state.can_be_restored for count, state in zip(counts, modes_at, strict=False)]


def _check_whole(flow: Flow) -> None:
    for node, example in flow.inputs.items():
        is_usual = isinstance(example, (torch.Tensor, torch.SymInt)) or "DeviceMesh" in repr(
            type(getattr(example, "real_obj", example))
        )
        if not is_usual or awaits_a_collective(example):
            raise LeaveWholeError("unusual_input", f"{node.name} is a {type(example).__name__}")
    if any(node.op == "get_attr" for node in flow.results) or flow.module.meta.get("backward_state_attr"):
        raise LeaveWholeError("unknown_side_effect")
    for step in flow.steps:
        for inner in with_subgraphs(step):
            if name_of(inner) in _LOOKS_BEHIND_VALUES:
                raise LeaveWholeError("unknown_side_effect", f"it calls {name_of(inner)}")
            if inner.meta.get("unbacked_bindings") and free_unbacked_symbols(value_of(inner)):
                raise LeaveWholeError("sizes_depend_on_data", f"of {inner.name}")
        if step.op == "call_module" or not _has_only_known_effects(step):
            raise LeaveWholeError("unknown_side_effect", f"it calls {step.target}")


def _has_only_known_effects(step: Node) -> bool:
    """A step with no tensor or symbol to give is there for an effect, which a later piece might rely on."""
    target = step.target
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return _namespace(step) not in _STATEFUL_NAMESPACES
    if any(isinstance(leaf, _VALUES) for leaf in leaves(value_of(step))):
        return True
    if step.op == "call_method":
        return isinstance(value_of(step.args[0]), (torch.Tensor, torch.Size, torch.SymInt))
    return (
        isinstance(target, torch._ops.HigherOrderOperator)
        or (isinstance(target, type) and (issubclass(target, tuple) or dataclasses.is_dataclass(target)))
        or getattr(target, "__module__", None) in _PURE_MODULES
        or name_of(step) in _PURE_FUNCTIONS | modes.KNOWN_STEPS
    )


def _namespace(step: Node) -> str:
    is_operator = isinstance(step.target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return str(step.target).partition(".")[0] if is_operator else ""


def _can_cross(step: Node, storages_of_inputs: set[int]) -> bool:
    if name_of(step) == modes.ENTER_AUTOCAST or isinstance(value := value_of(step), torch.SymInt):
        return True
    if _namespace(step) in COLLECTIVES and name_of(step) != "wait_tensor":
        return False  # Its result is not there until the wait.
    if type(value) is not FakeTensor and type(value).__name__ != "DTensor":
        return False
    parts = list(tensors_in(value))
    # Dynamo knows the content of a small constant, and a later step may need that at compile time.
    if any(
        type(it) is not FakeTensor or it.constant is not None or it.is_conj() or it.is_neg() for it in parts
    ):
        return False
    # A view with gaps crosses as a dense copy. Only for one of an input, as ``mask[:n, :n]``, is that unseen.
    is_view_of_input = type(value) is FakeTensor and storages_of(value) <= storages_of_inputs
    return is_view_of_input or all(map(layout_of, (value, *parts)))
