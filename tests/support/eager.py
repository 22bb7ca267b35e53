"""Runs what `eager.build` makes of a function, with neither Ray nor Inductor."""

import copy

import torch
from torch._ops import HigherOrderOperator
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from raycompile.background import eager
from raycompile.graph.call_context import without_function_modes
from raycompile.torch_api.traits import all_steps


class Eagerly:
    """The function, traced whole by Dynamo. `steps` has the names of what its graph calls."""

    def __init__(self, function, **how):
        torch.compiler.reset()
        self.steps = set()
        self._compiled = torch.compile(function, backend=self._backend, **{"fullgraph": True} | how)

    def __call__(self, *inputs, **named):
        return self._compiled(*inputs, **named)

    def _backend(self, graph, inputs):
        self.steps |= {_name(step.target) for step in all_steps(graph)}
        function = eager.build(graph, inputs)
        assert function is not None
        _spoil(graph)

        def run(*inputs):
            with without_function_modes():
                return function(*inputs)

        return run


def _name(target):
    return target.name() if isinstance(target, HigherOrderOperator) else getattr(target, "__name__", target)


def _spoil(graph):
    """Inductor's passes change a graph and its subgraphs in place. This leaves nothing that could run."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.graph.output_node().args = ((),)
            module.meta.pop("_checkpoint_context_fn", None)
            module.recompile()


def is_refused(function, *inputs):
    """Whether the function's graph has no eager function. The graph is not run."""

    class TracedError(Exception):
        pass

    def stop(*_):
        raise TracedError

    built = []
    torch.compiler.reset()
    try:
        torch.compile(function, backend=lambda *it: built.append(eager.build(*it)) or stop, fullgraph=True)(
            *inputs
        )
    except TracedError:
        return built == [None]
    raise AssertionError("Dynamo made no graph")


def training_step(function, inputs):
    """The outputs, the inputs' gradients, and the next random number, from a fixed seed."""
    inputs = copy.deepcopy(inputs)
    torch.manual_seed(0)
    outputs = tree_leaves(function(*inputs))
    if losses := [it.square().sum() for it in outputs if it.requires_grad]:
        sum(losses).backward()
    return outputs, [it.requires_grad for it in outputs], [it.grad for it in inputs], torch.rand(1)


def assert_like_eager(function, *inputs, through, **how):
    """`through` names a step that the graph must have, or the comparison would say nothing about it."""
    expected = training_step(function, inputs)
    ours = Eagerly(function, **how)
    assert_close(training_step(ours, inputs), expected)
    assert through in ours.steps
