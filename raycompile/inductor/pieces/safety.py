"""Where a graph can be cut without changing what it computes. When in doubt, it cannot."""

import itertools
from collections.abc import Iterator

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from raycompile.inductor.graphs.registered import COLLECTIVES
from raycompile.inductor.pieces import modes, mutation
from raycompile.inductor.pieces.flow import (
    Flow,
    LeaveWholeError,
    leaves,
    name_of,
    tensors_in,
    value_of,
    with_subgraphs,
)
from raycompile.inductor.pieces.layouts import layout_of

# These see a tensor's storage or autograd's graph, and both are different in a piece.
_LOOKS_BEHIND_VALUES = {
    *("as_strided", "as_strided_", "as_strided_scatter", "storage_offset", "untyped_storage", "data_ptr"),
    *("set_", "resize_", "resize_as_", "resize_storage_bytes_", "_unsafe_set_version_counter"),
    *("grad", "backward", "accumulate_grad_", "register_hook", "retain_grad"),
}
_VALUES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
_PURE_MODULES = {"_operator", "operator", "math", "builtins"}
_PURE_FUNCTIONS = {
    *("Size", "sym_int", "sym_float", "sym_max", "sym_min", "sym_not", "sym_ite", "sym_sum", "numel"),
    *("_assert", "_assert_async", "_check", "_check_is_size", "_log_api_usage_once", "FunctionCtx"),
    *("lazy_load_decompositions", "_backend_from_string"),
}
_STATEFUL_NAMESPACES = {"streams", "profiler", "mempool"}
_STOPS_GRADIENTS = {
    "detach",
    "_get_data_attr",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
    "new_tensor",
}


def legal_cuts(flow: Flow, modes_at: list[modes.Modes]) -> list[bool]:
    """For each cut, whether it is safe. Raises LeaveWholeError for a graph that has no safe cut at all."""
    _check_whole(flow)
    of_inputs = mutation.storages_of(list(map(value_of, flow.inputs)))
    forbidden = itertools.chain(
        (flow.crossed_by(step) for step in flow.steps if not _can_cross(step, of_inputs)),
        map(flow.crossed_by, _with_doubtful_gradients(flow, modes_at)),
        mutation.forbidden_cuts(flow),
    )
    changes = [0] * (len(flow.steps) + 2)
    for cuts in filter(None, forbidden):
        changes[cuts.start] += 1
        changes[cuts.stop] -= 1
    counts = itertools.accumulate(changes)
    return [not count and state.can_be_restored for count, state in zip(counts, modes_at, strict=False)]


def _check_whole(flow: Flow) -> None:
    for node, example in flow.inputs.items():
        if not isinstance(example, (torch.Tensor, torch.SymInt)) and type(example).__name__ != "DeviceMesh":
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
    # AOTAutograd gives a view of an input, such as ``mask[:n, :n]``, with exactly eager's strides.
    is_view_of_input = type(value) is FakeTensor and mutation.storages_of(value) <= storages_of_inputs
    return is_view_of_input or all(map(layout_of, (value, *parts)))


def _with_doubtful_gradients(flow: Flow, modes_at: list[modes.Modes]) -> Iterator[Node]:
    """Steps whose ``requires_grad`` cannot be taken at face value by the piece that reads them.

    If Dynamo says no and a gradient may flow all the same, that piece would drop it. If it says yes and none
    can reach the graph's results, earlier weights would get zeros where eager leaves their ``grad`` None.
    """
    if not flow.may_train:
        return
    differentiable = {node for node in flow.inputs if _requires_grad(node)}
    for step, state in zip(flow.steps, modes_at, strict=False):
        if _requires_grad(step):
            differentiable.add(step)
        elif state.is_grad_enabled and differentiable.intersection(_gradient_sources(step)):
            differentiable.add(step)
            yield step
    reached = flow.results & differentiable
    for step in reversed(flow.steps):
        if step in reached:
            reached.update(differentiable.intersection(_gradient_sources(step)))
        elif step in differentiable:
            yield step


def _requires_grad(node: Node) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves(value_of(node)))


def _gradient_sources(step: Node) -> list[Node]:
    """The arguments to which this step may pass a gradient."""
    name = name_of(step)
    has_floats = any(it.is_floating_point() or it.is_complex() for it in tensors_in(value_of(step)))
    if not has_floats or name in _STOPS_GRADIENTS or name.endswith("_like"):
        return []
    return list(step.all_input_nodes[:1] if name == "to" or name.endswith("_as") else step.all_input_nodes)
