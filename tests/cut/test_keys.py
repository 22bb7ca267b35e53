"""Layers that differ in one small thing are never taken for one piece."""

import collections
import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raycompile.cut import modes, split
from raycompile.cut.keys import Keys, _constant
from raycompile.cut.writes import Writes
from tests.support.pieces import plan_for

# By name: a part of a layer, which takes its variant, and the variants.
KNOBS = {
    "float": (lambda x, it: x * it, [0.5, 0.5000001, -0.5]),
    "zero": (lambda x, it: x.copysign(it), [0.0, -0.0]),
    "type of number": (lambda x, it: x + torch.full((), it), [1, 1.0, True]),
    "string": (lambda x, it: functional.gelu(x, approximate=it), ["none", "tanh"]),
    "dtype": (lambda x, it: x.to(it).float(), [torch.float16, torch.bfloat16]),
    "dimension": (lambda x, it: x.softmax(it), [0, 1]),
    "keyword": (lambda x, it: torch.add(x, x, alpha=it), [1, 2]),
    "function": (lambda x, it: it(x), [torch.sin, torch.cos]),
    "method": (lambda x, it: getattr(x, it)(), ["sin", "cos"]),
    "slice": (lambda x, it: x + x[it : it + 1], [0, 1]),
    "list": (lambda x, it: x.flip(it), [[0], [1], [0, 1]]),
    "wiring": (lambda x, it: (lambda a, b: a - b if it else b - a)(x.sin(), x.cos()), [False, True]),
    "subgraph": (lambda x, it: checkpoint(lambda y: y.sin() * it, x, use_reentrant=False), [2, 3]),
    "option of a subgraph": (
        lambda x, it: checkpoint(torch.sin, x, use_reentrant=False, preserve_rng_state=it),
        [True, False],
    ),
}
WEIGHTS = {
    "strides": lambda: torch.randn(8, 8).t().requires_grad_(),
    "dtype": lambda: torch.randn(8, 8).double().requires_grad_(),
    "frozen": lambda: torch.randn(8, 8),
    "parameter": lambda: torch.nn.Parameter(torch.randn(8, 8)),
    "alignment": lambda: torch.randn(65)[1:].view(8, 8).requires_grad_(),
    "usual": lambda: torch.randn(8, 8, requires_grad=True),
}


def check(kinds, part, weights):
    """Two layers are to have the same key if they are of the same kind, and only then."""

    def stack(x, weights):
        x = x.cos()
        for kind, weight in zip(kinds, weights, strict=True):
            x = part((x @ weight.float()).sigmoid(), kind).tanh()
        return x

    plan = plan_for(stack, torch.randn(8, 8, requires_grad=True), [WEIGHTS[it]() for it in weights])
    flow, keys = plan.flow, Keys(plan.flow)
    ends = [index + 1 for index, step in enumerate(flow.steps) if step.target == "tanh"]
    splitter = split.Splitter(flow, modes.at_each_cut(flow), Writes(flow))
    layers = [splitter.segment(*it) for it in itertools.pairwise([1, *ends])]
    by_layer = list(map(keys.of_segment, layers))
    for (one, ones_key), (other, others_key) in itertools.combinations(zip(kinds, by_layer, strict=True), 2):
        assert (ones_key == others_key) == (one == other)

    # Wherever the plan cuts, a piece that is used twice must have the same code both times.
    by_piece = {}
    for number, segment in zip(plan.pieces, plan.segments, strict=True):
        code = split.extract(flow, segment).code
        assert by_piece.setdefault(number, code) == code


@settings(max_examples=40)
@given(st.sampled_from(sorted(KNOBS)), st.data())
def test_layers_that_differ_in_one_constant_or_operator(name, data):
    part, variants = KNOBS[name]
    kinds = data.draw(st.lists(st.integers(0, len(variants) - 1), min_size=3, max_size=6))
    check(kinds, lambda x, kind: part(x, variants[kind]), ["usual"] * len(kinds))


@settings(max_examples=12)
@given(st.sampled_from(sorted(WEIGHTS)), st.lists(st.booleans(), min_size=3, max_size=6))
def test_layers_that_differ_in_one_property_of_an_input(name, is_odd):
    kinds = [name if it else "usual" for it in is_odd]
    check(kinds, lambda x, kind: x.sin(), kinds)


def test_values_that_are_made_anew_each_time_are_told_apart():
    """Such as what a tensor subclass says of itself. Each is freed at once, and the next gets its address."""

    class Opaque:
        pass

    Scale = collections.namedtuple("Scale", "factor")
    assert len({_constant(Opaque()) for _ in range(9)}) == 9
    assert len({_constant(Scale(index % 3)) for index in range(9)}) == 3
