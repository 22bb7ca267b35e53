"""Graphs that could go to an actor, but must not run eagerly meanwhile."""

import inspect
import re
from collections.abc import Sequence

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from raycompile.background import pending
from raycompile.graph.caching import graph_facts, registered
from raycompile.torch_api.traits import all_steps
from raycompile.torch_api.types import Compiled

_RANDOM = re.compile("rand|bernoulli|normal_?$|multinomial|uniform|exponential|poisson|gumbel|rrelu")


def find(graph: GraphModule, inputs: Sequence[object], eager_function: Compiled | None) -> str | None:
    """The reason to count. ``eager_function`` is what ``eager.build`` gave for the graph."""
    if eager_function is None:
        return "background_cannot_run_eagerly"
    distributed = torch.distributed
    has_peers = (
        distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
    )
    if has_peers and (
        _may_run_collectives(graph, inputs)
        or any(map(_has_gradient_hooks, inputs))
        or not _each_output_needs_every_input(graph)
    ):
        return "background_ranks_could_differ"
    return None if pending.has_room() else "background_is_full"


def may_be_replayed(graph: GraphModule) -> bool:
    """Gradient caching calls a model under ``no_grad``, and later repeats that from the same random state."""
    is_first_pass = not torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return is_first_pass and any(map(_is_random, all_steps(graph)))


def _is_random(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    if name == "scaled_dot_product_attention":
        return bool(node.kwargs.get("dropout_p", node.args[4:5] and node.args[4]))
    if inspect.isfunction(node.target):  # Such as dropout, or multi-head attention.
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        if "training" in (given := bound.arguments) and {"p", "dropout_p"} & given.keys():
            return bool(given["training"] and given.get("p", given.get("dropout_p")))
    return "dropout" in name or _RANDOM.search(name) is not None


def _may_run_collectives(graph: GraphModule, inputs: Sequence[object]) -> bool:
    """Compiled code may merge, drop or reorder them. A subclass or an operator may hide some."""
    return any(map(is_traceable_wrapper_subclass, inputs)) or any(
        graph_facts.is_distributed(step.target) or registered.is_users_operator(step.target)
        for step in all_steps(graph)
    )


def _has_gradient_hooks(value: object) -> bool:
    """They may start collectives, and gradients arrive in another order from compiled code."""
    return isinstance(value, torch.Tensor) and bool(
        value._backward_hooks or value._post_accumulate_grad_hooks
    )


def _each_output_needs_every_input(graph: GraphModule) -> bool:
    """Otherwise an input may get zeros from the compiled backward, and no gradient from the eager one.

    DDP and FSDP start collectives as gradients arrive, so ranks that have not all swapped would not match.
    """
    reached: dict[Node, int] = {}  # A bit for each input that the node's gradient flows to.
    every_input = 0
    for index, node in enumerate(graph.graph.nodes):
        values = torch.utils._pytree.tree_leaves(node.meta.get("example_value"))
        if any(isinstance(it, torch.Tensor) and it.requires_grad for it in values):
            reached[node] = 0
            if node.op == "placeholder":
                reached[node] = 1 << index
                every_input |= 1 << index
            for source in node.all_input_nodes:
                reached[node] |= reached.get(source, 0)
    return all(
        reached.get(it, every_input) == every_input for it in graph.graph.output_node().all_input_nodes
    )
