"""What the linker must know of a piece beyond AOTAutograd's metadata. It is read from the traced graphs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch._inductor import inductor_prims
from torch._prims import rng_prims
from torch.fx import GraphModule, Node

from raycompile.graph.aten import AtenGraph
from raycompile.torch_api.traits import all_steps, example_sizes
from raycompile.torch_api.types import AutogradEntry

Form = tuple[tuple[int, ...], torch.dtype]
"""A tensor's shape in the call that was traced, and its type."""

WAS_CHECKPOINTED = "raycompile_was_checkpointed"
"""A note on the node that draws a graph's seeds."""

_TAKE_A_TANGENT = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
_READ_STORAGE = ("as_strided", "storage_offset")


@dataclass(frozen=True)
class Seeds:
    """Inductor draws one seed for each random operator of a graph, and all of them in one call."""

    count: int
    device: torch.device

    come_first: bool
    """Whether no other operator of the piece uses the generator before that call."""

    generator: int | None
    """Checkpointed random operators on a GPU each have a generator. This is its number, if this has one."""


@dataclass(frozen=True)
class PieceFacts:
    """Numbers and lists are by position among the piece's inputs or outputs."""

    obstacle: str | None = None
    """A reason to leave the graph whole, wherever it is cut. The other facts may then be missing."""

    output_forms: Sequence[Form | None] = ()
    """None for a value that is no plain tensor."""

    is_read: Sequence[bool] = ()
    gets_gradient: Sequence[bool] = ()

    saved_inputs: Sequence[int | None] = ()
    """For each value that is saved for the backward pass: which input it is, if any."""

    reads_storage: bool = False
    """Whether an operator such as ``as_strided`` can tell a tensor from an equal one."""

    seeds: Seeds | None = None


def attach(entry: AutogradEntry, facts: PieceFacts) -> None:
    """As an attribute of AOTAutograd's entry, the facts are cached and sent with it."""
    entry.raycompile_facts = facts


def of(entry: AutogradEntry) -> PieceFacts:
    return entry.raycompile_facts  # type: ignore[no-any-return]


def takes_tangent(output_info: Any) -> bool:
    """Whether the backward graph has an input for this output's gradient."""
    requires_grad = getattr(output_info, "requires_grad_for_backward", output_info.requires_grad)
    return bool(requires_grad and output_info.output_type in _TAKE_A_TANGENT)


def seed_draws(graph: AtenGraph) -> Sequence[Node]:
    return graph.module.graph.find_nodes(op="call_function", target=inductor_prims.seeds)  # type: ignore[no-any-return]


def read(entry: AutogradEntry, forward: AtenGraph, backward: AtenGraph | None) -> PieceFacts:
    if obstacle := _obstacle(entry, forward, backward):
        return PieceFacts(obstacle)
    meta, placeholders = entry.runtime_metadata, forward.module.graph.find_nodes(op="placeholder")
    inputs = _plain(meta.subclass_inp_meta, placeholders)
    outputs = _plain(meta.subclass_fw_graph_out_meta[: meta.num_outputs], forward.outputs)
    gradients: Sequence[object] = [None] * len(inputs)
    if backward is not None:
        subclasses = entry.maybe_subclass_meta
        gradients = _plain(subclasses.grad_input_metas, backward.outputs) if subclasses else backward.outputs
    positions = {node: position for position, node in enumerate(inputs) if isinstance(node, Node)}
    saved = forward.outputs[len(forward.outputs) - (entry.num_fw_outs_saved_for_bw or 0) :]
    return PieceFacts(
        output_forms=[_form(it) for it in outputs],
        is_read=[not isinstance(it, Node) or bool(it.users) for it in inputs],
        gets_gradient=[it is not None for it in gradients],
        saved_inputs=[positions.get(it) for it in saved],
        reads_storage=any(
            word in str(step.target) for step in all_steps(forward.module) for word in _READ_STORAGE
        ),
        seeds=_seeds(forward),
    )


def _obstacle(entry: AutogradEntry, forward: AtenGraph, backward: AtenGraph | None) -> str | None:
    meta = entry.runtime_metadata
    if any(it.needs_post_compile for it in entry.dispatch_wrappers):
        return "aliased_inputs_are_mutated"
    if meta.tokens or meta.num_backward_tokens or meta.is_rng_op_functionalized:
        return "unknown_side_effect"
    if backward is not None:
        if backward.module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default):
            return "backward_writes"
        if seed_draws(backward):
            return "random_order"
    return "random_order" if len(seed_draws(forward)) > 1 else None


def _plain(metas: Sequence[Any], flat: Sequence[Any]) -> list[Any]:
    """Tracing has flattened each tensor subclass into its parts. Here, its description stands for it."""
    return [flat[it.unwrapped_idx] if isinstance(it, PlainTensorMeta) else it for it in metas]


def _form(output: object) -> Form | None:
    value = output.meta.get("val") if isinstance(output, Node) else None
    return (tuple(example_sizes(value.shape)), value.dtype) if isinstance(value, torch.Tensor) else None


def _seeds(forward: AtenGraph) -> Seeds | None:
    for draw in seed_draws(forward):
        earlier, device = [it for it in forward.module.graph.nodes if it < draw], draw.meta["val"].device
        has_generator = draw.meta.get(WAS_CHECKPOINTED) and device.type == "cuda"
        has_generator = has_generator and torch._functorch.config.graphsafe_rng_functionalization
        generators = sum(it.target is rng_prims.graphsafe_run_with_rng_state for it in earlier)
        comes_first = bool(has_generator) or not any(map(_uses_generator, earlier))
        return Seeds(draw.args[0], device, comes_first, generators if has_generator else None)
    return None


def _uses_generator(node: Node) -> bool:
    if node.op == "get_attr":
        subgraph = getattr(node.graph.owning_module, node.target)
        return isinstance(subgraph, GraphModule) and any(map(_uses_generator, subgraph.graph.nodes))
    operator, args = node.target, node.args
    if getattr(operator, "__name__", "") == "run_and_save_rng_state":
        operator, *args = args
    if (
        not isinstance(operator, torch._ops.OpOverload)
        or torch.Tag.nondeterministic_seeded not in operator.tags
    ):
        return False
    names = [it.name for it in operator._schema.arguments]
    return "dropout_p" not in names or bool(
        (dict(zip(names, args, strict=False)) | node.kwargs).get("dropout_p")
    )
