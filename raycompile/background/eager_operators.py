"""What runs in eager for each higher-order operator that Dynamo's graph can hold.

An operator that is in none of the lists here is treated like those of ``FOREGROUND``.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from raycompile.torch_api.traits import accelerators, all_steps

Function = Callable[..., Any]

CONTROL_FLOW = frozenset(
    {"associative_scan", "cond", "map_impl", "scan", "switch", "while_loop", "while_loop_stack_output"}
)
"""The user's eager program calls the same operators. They trace their subgraphs to differentiate them."""

UNCHANGED = CONTROL_FLOW | {
    *("flat_apply", "hints_wrapper", "out_dtype", "print", "register_hook", "strict_mode"),
    *("wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
}
"""Their own eager implementations do what the user's program does."""

_CHECKPOINTS = frozenset({"tag_activation_checkpoint", "wrap_activation_checkpoint"})
_AUTOGRAD_FUNCTION = "autograd_function_apply"

REPLACED = _CHECKPOINTS | {_AUTOGRAD_FUNCTION, "invoke_subgraph"}
"""``function_for`` has a function to run in place of each."""

FOREGROUND = frozenset(
    {
        # Only generated code has their speed and memory use. Eager flex attention stores every score.
        *("flex_attention", "flex_attention_backward", "flex_gemm", "inline_asm_elementwise"),
        # They launch the user's kernels through the compiler's own tables, which no graph actor has either.
        *("triton_kernel_wrapper_functional", "triton_kernel_wrapper_mutation"),
        *("cutedsl_kernel_wrapper_functional", "cutedsl_kernel_wrapper_mutation"),
        # They put a wrapper or a backward pass of their own around the user's function.
        *("custom_function_call", "dynamo_bypassing_wrapper", "foreach_map", "invoke_leaf_function"),
        *("invoke_quant", "invoke_quant_packed", "local_map_hop"),
        # They come from export or a later stage of the compiler, so no eager program defines their meaning.
        *("_export_tracepoint", "aoti_call_delegate", "executorch_call_delegate", "inductor_compiled_code"),
        *("auto_functionalized", "auto_functionalized_v2", "call_torchbind", "run_const_graph"),
        *("graphsafe_run_with_rng_state", "run_and_save_rng_state", "run_dtensor_rng_op"),
        *("run_with_rng_state", "trace_wrapped", "with_effects", "control_deps"),
    }
)
"""A graph that has one of these is not run eagerly."""

_FUNCTORCH_STEPS = {"_grad_increment_nesting", "_jvp_increment_nesting", "_vmap_increment_nesting"}


def can_run(graph: GraphModule) -> bool:
    steps = list(all_steps(graph))
    if not all(_can_run_step(step) for step in steps if _operator_name(step) is not None):
        return False
    # functorch's transforms accept neither saved-tensor hooks nor ``_TracedFunction``.
    has_transforms = any(getattr(step.target, "__name__", None) in _FUNCTORCH_STEPS for step in steps)
    return not (has_transforms and any(map(_saves_tensors_itself, steps)))


def _can_run_step(step: Node) -> bool:
    name = _operator_name(step)
    if name in CONTROL_FLOW:  # Our replacements cannot be traced.
        return not any(_saves_tensors_itself(it) for body in _subgraphs(step) for it in all_steps(body))
    if name == _AUTOGRAD_FUNCTION:
        # Each option stands for a method of ``ctx``, and torch adds new ones.
        known_options = inspect.signature(_apply_autograd_function).parameters.keys()
        # A backward pass that switches grad mode itself would switch it back to "off", whatever it was.
        switches = [it.args for it in _grad_switches(step.args[1])]
        return step.kwargs.keys() <= known_options and switches in ([], [(False,), (True,)])
    return name in UNCHANGED or name in REPLACED


def _saves_tensors_itself(step: Node) -> bool:
    return (name := _operator_name(step)) in _CHECKPOINTS or name == _AUTOGRAD_FUNCTION


def _operator_name(step: Node) -> str | None:
    return step.target.name() if isinstance(step.target, HigherOrderOperator) else None


def _subgraphs(step: Node) -> list[GraphModule]:
    owner = step.graph.owning_module
    values = [getattr(owner, it.target, None) for it in step.all_input_nodes if it.op == "get_attr"]
    return [it for it in values if isinstance(it, GraphModule)]


def _grad_switches(subgraph: Node) -> list[Node]:
    graph = getattr(subgraph.graph.owning_module, subgraph.target).graph
    return list(graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled))


def steps_to_leave_out(subgraph: Node) -> list[Node]:
    """Dynamo puts the backward pass of an autograd function under ``no_grad``. In eager, autograd decides."""
    is_backward = any(
        _operator_name(it) == _AUTOGRAD_FUNCTION and it.args[1] is subgraph for it in subgraph.users
    )
    return _grad_switches(subgraph) if is_backward else []


def module_tensors(graph: GraphModule) -> set[int]:
    """The ids of the example values of parameters and buffers. Subgraphs have the same example values."""
    return {
        id(value)
        for node in graph.graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("example_value"), torch.nn.Parameter)
        or node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    }


def function_for(step: Node, module_tensors: set[int]) -> Function:
    """What to call with the step's arguments, whose subgraphs have become functions."""
    name = _operator_name(step)
    if name in _CHECKPOINTS:
        return _checkpoint_for(step, module_tensors)
    replacements: dict[str | None, Function] = {
        _AUTOGRAD_FUNCTION: _apply_autograd_function,
        "invoke_subgraph": _call_subgraph,
    }
    return replacements.get(name, step.target)


def _call_subgraph(subgraph: Function, _identifier: object, *operands: object) -> Any:
    """In eager, a ``nested_compile_region`` is a plain call. The operator refuses dispatch modes."""
    return subgraph(*operands)


def _checkpoint_for(step: Node, module_tensors: set[int]) -> Function:
    """Dynamo's operator leaves the random state, and on some versions all recomputing, to the compiler."""
    (subgraph,) = _subgraphs(step)
    context_fn = subgraph.meta.get("_checkpoint_context_fn", noop_context_fn)
    devices = accelerators(subgraph)
    # Dynamo has made arguments of the weights and buffers that the block uses. ``checkpoint`` would pass them
    # to saved-tensor hooks, and raise if one changes, as batch norm's statistics do.
    saved_places = [
        place
        for place, it in enumerate(step.args[1:])
        if not (isinstance(it, Node) and id(it.meta.get("example_value")) in module_tensors)
    ]

    def run_checkpointed(body: Function, *operands: object, **options: Any) -> Any:
        unsaved = [None if place in saved_places else it for place, it in enumerate(operands)]

        def block(_markers: object, *saved: object) -> Any:
            arguments = list(unsaved)
            for place, value in zip(saved_places, saved, strict=True):
                arguments[place] = value
            return body(*arguments)

        # ``checkpoint`` restores the random state and autocast only for the devices of its arguments.
        markers = [torch.empty(0, device=it) for it in devices]
        options = _checkpoint_options(options) | {"context_fn": context_fn}
        return checkpoint(block, markers, *(operands[place] for place in saved_places), **options)

    return run_checkpointed


def _checkpoint_options(given: dict[str, Any]) -> dict[str, Any]:
    """The user's, but for two that compiled code ignores, and that could cost gradients before the swap."""
    # The reentrant kind runs the block under ``no_grad``, but Dynamo has traced it with gradients.
    options = given | {"use_reentrant": False}
    if given.get("use_reentrant") is not False:
        options["early_stop"] = False  # That kind repeats the whole block, with all its side effects.
    # A capture of a CUDA graph may forbid reading the random state, so there the user's choice stands.
    if not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()):
        options["preserve_rng_state"] = True
    return options


def _apply_autograd_function(
    forward: Function,
    backward: Function,
    *operands: object,
    saved_for_backward_idx: Sequence[int],
    non_differentiable_idx: Sequence[int],
    dirty_idx: Sequence[int] = (),
    output_grad_dtypes: Sequence[torch.dtype | None] | None = None,
) -> Any:
    """Dynamo's operator keeps saved tensors in a closure.

    There checkpointing cannot drop them, the backward pass does not free them, and no change is noticed.
    """

    def run_forward(ctx: Any) -> Any:
        outputs, kept = forward(*operands)
        ctx.run_backward, ctx.saved_places = backward, saved_for_backward_idx
        ctx.save_for_backward(*(kept[place] for place in saved_for_backward_idx))
        # The rest were attributes of the user's ``ctx``.
        ctx.kept = [None if place in saved_for_backward_idx else it for place, it in enumerate(kept)]
        listed = outputs if isinstance(outputs, tuple | list) else [outputs]
        ctx.mark_dirty(*(it for place, it in enumerate(listed) if place in dirty_idx))
        ctx.mark_non_differentiable(
            *(it for place, it in enumerate(listed) if place in non_differentiable_idx)
        )
        if output_grad_dtypes is not None:
            ctx.set_output_grad_dtype(*output_grad_dtypes)
        return outputs

    return _TracedFunction.apply(*operands, run_forward)


class _TracedFunction(torch.autograd.Function):  # type: ignore[misc]
    """The last argument runs the forward pass. It is last since autograd wants a dirty view to be first."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return arguments[-1](ctx)

    @staticmethod
    def backward(ctx: Any, *gradients: object) -> tuple[object, ...]:
        kept = list(ctx.kept)
        for place, value in zip(ctx.saved_places, ctx.saved_tensors, strict=True):
            kept[place] = value
        return (*ctx.run_backward(*gradients, *kept), None)
