"""Turns Dynamo's graph into a function that does what the user's program does in eager.

The graph's own ``forward`` does not. Some of its higher-order operators exist only to be traced, and its
``with`` blocks have become pairs of steps, of which an error skips the second.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo._trace_wrapped_higher_order_op import BackwardState
from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node

from raycompile.background import eager_operators, thread_state
from raycompile.torch_api.traits import all_steps
from raycompile.torch_api.types import Compiled


def build(graph: GraphModule, inputs: Sequence[object]) -> Compiled | None:
    """None if the graph cannot run with eager's meaning.

    Call it before Inductor's passes, which change the graph and its subgraphs in place. The function holds
    on to none of them.
    """
    if any(map(_needs_compiled_code, inputs)):
        return None
    if not (eager_operators.can_run(graph) and all(map(thread_state.can_run, all_steps(graph)))):
        return None
    forward = _forward(graph, eager_operators.module_tensors(graph), left_out=())
    return thread_state.restoring_on_error(forward, graph.graph)


def _needs_compiled_code(value: object) -> bool:
    if isinstance(value, BackwardState):  # It carries hooks that only compiled autograd can call.
        return True
    # Dynamo has traced a subclass's ``__torch_function__`` into the graph, and eager would apply it again.
    return (
        isinstance(value, torch.Tensor)
        and type(value) is not torch.Tensor
        and type(value).__torch_function__ is not torch._C._disabled_torch_function_impl
    )


def _forward(module: GraphModule, module_tensors: set[int], left_out: Sequence[Node]) -> Callable[..., Any]:
    """The code of a copy of the graph. Its first argument is for ``thread_state.enter_inference_mode``."""
    copy = Graph()
    inference_blocks = copy.placeholder("inference_blocks")
    copies: dict[Node, Node] = {}
    attributes: dict[str, object] = {}
    for node in module.graph.nodes:
        if node in left_out:
            continue
        new = copies[node] = copy.node_copy(node, copies.__getitem__)
        new.meta = {}  # It would keep the trace's fake tensors alive.
        if node.op in ("get_attr", "call_module") and node.target not in attributes:
            value = operator.attrgetter(node.target)(module)
            if node.op == "get_attr" and isinstance(value, GraphModule):
                body = _forward(value, module_tensors, eager_operators.steps_to_leave_out(node))
                value = thread_state.for_subgraph(body, value.graph)
            attributes[node.target] = value
        elif isinstance(node.target, HigherOrderOperator):
            new.target = eager_operators.function_for(node, module_tensors)
        elif node.target is torch.autograd.grad_mode._enter_inference_mode:
            new.target, new.args = thread_state.enter_inference_mode, (inference_blocks, *new.args)
    forward: Callable[..., Any] = GraphModule(attributes, copy).forward
    return forward
