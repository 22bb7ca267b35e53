"""Helpers for tests of cutting. Most generate no code, which is far quicker."""

import copy

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import raycompile
from raycompile.cut import plan
from raycompile.cut.flow import LeaveWholeError
from raycompile.report.counters import counters
from raycompile.settings import resolve


def without_codegen(function, pieces="on", **how):
    """For a test that has the fixture `traced_only`."""
    torch.compiler.reset()
    counters.reset()
    how = {"fullgraph": True, **how}
    return torch.compile(function, backend="raycompile", options={"raycompile.pieces": pieces}, **how)


def plan_for(function, *inputs, pieces="on", options=None, **kwargs):
    """The first plan, before any check, or the reason why there is none. Nothing runs."""

    class Planned(BaseException):
        pass

    def backend(graph, inputs):
        try:
            with torch._inductor.config.patch(options or {}):
                raise Planned(plan.make(graph, inputs, resolve({"pieces": pieces})))
        except LeaveWholeError as error:
            raise Planned(error.reason) from error

    torch.compiler.reset()
    try:
        torch.compile(function, backend=backend, fullgraph=True)(*inputs, **kwargs)
    except Planned as planned:
        return planned.args[0]


def counts():
    stats = raycompile.stats()
    assert stats.whole_reasons == {}, stats
    return stats.pieces_compiled, stats.pieces_reused


def step(model, forward, inputs):
    """Everything that one step gives or changes."""
    model.zero_grad()
    torch.compiler.cudagraph_mark_step_begin()
    args, kwargs = copy.deepcopy(([], inputs) if isinstance(inputs, dict) else (inputs, {}))
    outputs = [it for it in tree_leaves(forward(*args, **kwargs)) if isinstance(it, torch.Tensor)]
    if losses := [it.float().sin().mean() for it in outputs if it.requires_grad]:
        sum(losses).backward()
    gradients = [weight.grad for weight in model.parameters()]
    found = [*outputs, *gradients, *model.buffers(), *tree_leaves((args, kwargs))]
    return [it.detach().clone() if isinstance(it, torch.Tensor) else it for it in found]


def assert_matches_eager(model, compile_, *steps, **tolerances):
    """Each of `steps` is a list or a dictionary of inputs."""
    reference, compiled = copy.deepcopy(model), compile_(model)
    for inputs in steps:
        assert_close(step(model, compiled, inputs), step(reference, reference, inputs), **tolerances)


class Stack(torch.nn.Module):
    """Runs `layer(self, index, x, *more)` for each of its weights, between a first and a last step."""

    def __init__(self, layer, depth=4, width=8):
        super().__init__()
        self.layer = layer
        self.weights = torch.nn.ParameterList(torch.randn(width, width) / width**0.5 for _ in range(depth))
        self.first = torch.nn.Linear(width, width)

    def forward(self, x, *more):
        x = self.first(x)
        for index in range(len(self.weights)):
            x = self.layer(self, index, x, *more)
        return x.cos()


def residual(stack, index, x):
    return x + (x @ stack.weights[index]).tanh()
