"""Random stacks of layers, made of all that is hard to cut, and a comparison of one in pieces with the whole.

`python -m tests.support.stacks FIRST COUNT [--codegen] [--device cuda]` runs many seeds.
"""

import contextlib
import itertools
import random
import textwrap
from collections import Counter
from types import SimpleNamespace

import click
import torch
from torch.testing import assert_close

import raycompile
from raycompile.report.counters import counters
from tests.support.no_codegen import no_codegen

ROWS, WIDTH = 4, 8


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.05, 0.05)


class NoGradientForScale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        return x * (1 + scale.tanh())

    @staticmethod
    def backward(context, gradient):
        return gradient, None


# `x` runs through the layers, and `side` and `view` beside it. Lines write to `state`, `caches` and `mean`.
LINES = {
    "views": [
        "view = x[1:3]",
        "view = x.view(-1)",
        "view = x.t()",
        "view = side[:, :4]",
        "view = state[0]",
        "x = x + view.sum() / 8",
        "x = x.t().contiguous().t()",
        "x = torch.cat(x.chunk(2, -1)[::-1], -1)",
        "side = x[:1].expand_as(x)",
        "side = table[: len(x)]",
        "x = x + x.contiguous().as_strided((1, WIDTH), (WIDTH, 1), 1)",
    ],
    "writes": [
        "x += side",
        "x.mul_(0.5)",
        "x = functional.leaky_relu(x, 0.5, True)",
        "x[0] = side[1]",
        "view.detach().mul_(0.5)",
        "state.add_(x.detach())",
        "state[1].mul_(0.5)",
        "caches[i].copy_(x.detach())",
        "x = x + caches[i]",
        "x = x * state.cos()",
        "x = functional.batch_norm(x, mean, variance, training=True)",
        "x = x * variance",
    ],
    "copies": ["side = state * 1", "side = x.clone()", "side = side + 0", "x = x * 1", "x = x * side.cos()"],
    "dead ends": [
        "side = x.detach()",
        "side = (x * scale).sin()",
        "side = scale.square().sum().sqrt().expand_as(x)",
        "x = x + side.detach()",
        "x = x + torch.zeros_like(side)",
        "x = x + side.argmax() / 32",
        "x = x + side",
    ],
    "functions": [
        "x = Clip.apply(x)",
        "x = NoGradientForScale.apply(x, side)",
        "x = torch.cond(x.sum() > 0, lambda t: (t @ w).sin(), lambda t: (t @ w).cos(), (x.contiguous(),))",
        "x = checkpoint(lambda t: (t @ w).sin(), x, use_reentrant=False)",
        "x = checkpoint(lambda t: functional.dropout(t @ w, 0.5), x, use_reentrant=False)",
    ],
    "random": ["x = functional.dropout(x, 0.25)", "side = torch.rand_like(x)", "x = x + torch.randn_like(x)"],
    "grad modes": [
        "with torch.no_grad():\n    side = (x @ w).sin()",
        "with torch.no_grad():\n    side = table[: len(x)]",
        "with torch.no_grad():\n    view = x[0]",
        "with torch.enable_grad():\n    side = (x * scale).sin()",
    ],
    "results": [
        "results.append(x)",
        "results.append(side)",
        "results.append(view)",
        "results.append(x.t())",
        "results.append((x @ extra).sin())",
    ],
}
_MATMULS = ["x = (x @ w).tanh() * 2", "x = x + (x @ w).tanh()", "x = x.sin() @ w"]


def source(seed):
    choose = random.Random(seed)

    def lines(least, most):
        kinds = choose.choices(list(LINES), k=choose.randint(least, most))
        return [choose.choice(LINES[kind]) for kind in kinds]

    layer = [*lines(1, 4), choose.choice(_MATMULS)]
    choose.shuffle(layer)
    parts = [
        "results, i, w, x = [], 0, extra, (x * scale).cos()",
        "side, view = x + 1, (x - 1)[0]",
        *lines(0, 2),
        "for i, w in enumerate(weights):",
        textwrap.indent("\n".join(layer), "    "),
        *lines(0, 2),
        "return (*results, x)",
    ]
    arguments = "x, weights, scale, table, extra, state, caches, mean, variance"
    return f"def stack({arguments}):\n" + textwrap.indent("\n".join(parts), "    ")


def _inputs(seed, device):
    torch.manual_seed(seed)
    depth = 3 + seed % 3

    def new(*shape):
        return torch.randn(shape, device=device) / 2

    weights = [torch.nn.Parameter(new(WIDTH, WIDTH)) for _ in range(depth)]
    others = [torch.nn.Parameter(new(*shape)) for shape in ((WIDTH,), (9, WIDTH), (WIDTH, WIDTH))]
    written = new(ROWS, WIDTH), [new(ROWS, WIDTH) for _ in range(depth)], new(WIDTH), new(WIDTH).abs() + 0.5
    return [new(ROWS, WIDTH).requires_grad_(seed % 2 == 0), weights, *others, *written]


def observe(function, seed, device):
    """All that a program can see of two steps."""
    choose, inputs = random.Random(seed), _inputs(seed, device)
    tensors, arrivals, seen = torch.utils._pytree.tree_leaves(inputs), [], []
    for number, tensor in enumerate(tensors):
        if tensor.requires_grad:
            tensor.register_post_accumulate_grad_hook(lambda _, number=number: arrivals.append(number))
    trains, is_late, retains = (choose.random() < chance for chance in (0.85, 0.3, 0.3))
    losses = []
    for _ in range(2):
        with torch.set_grad_enabled(trains):
            results = function(*inputs)
        memory = [it.untyped_storage().data_ptr() for it in (*results, *tensors)]
        seen.append(
            SimpleNamespace(
                values=[it.detach().clone() for it in (*results, *tensors)],
                flags=[it.requires_grad for it in results] + [torch.is_grad_enabled()],
                aliases=[one == other for one, other in itertools.combinations(memory, 2)],
            )
        )
        used = [it for it in results if choose.random() < 0.7 and it.grad_fn is not None]
        losses += [sum(it.sin().sum() for it in used)] if used else []
        while losses and (not is_late or len(seen) == 2):  # A late one follows the next forward pass.
            for retain in [True] * retains + [False]:
                losses[0].backward(retain_graph=retain)
            del losses[0]
    gradients = [it.grad for it in tensors]
    return SimpleNamespace(
        steps=seen, gradients=gradients, order=arrivals, next_random=torch.rand(2, device=device)
    )


def _assert_same(ours, whole, eager):
    """Inductor gives some copies, such as `x * 1`, their source's memory. Which depends on the graph."""
    close = {"atol": 2e-3, "rtol": 2e-3, "equal_nan": True}
    for found, expected, plain in zip(ours.steps, whole.steps, eager.steps, strict=True):
        assert_close(found.values, expected.values, **close)
        assert found.flags == expected.flags
        assert all(
            it in others for it, *others in zip(found.aliases, expected.aliases, plain.aliases, strict=True)
        )
    assert [it is None for it in ours.gradients] == [it is None for it in whole.gradients]
    assert_close(ours.gradients, whole.gradients, **close)
    assert ours.order == whole.order
    assert_close(ours.next_random, whole.next_random)


def compare(seed, generates_code, device="cpu"):
    """Raises if a cut can be seen. Returns "cut", or why the graph stayed whole or was not compared."""
    names = dict(globals())
    exec(source(seed), names)
    stack, dynamic = names["stack"], seed % 5 == 0

    def compiled(backend, **options):
        torch.compiler.reset()
        function = torch.compile(
            stack, backend=backend, options=options or None, dynamic=dynamic, fullgraph=True
        )
        with torch._functorch.config.patch(donated_buffer=bool(options.get("raycompile.pieces") == "on")):
            return observe(function, seed, device)

    with (
        contextlib.nullcontext() if generates_code else no_codegen(),
        torch._dynamo.config.patch(specialize_float=True),
    ):
        try:
            eager = observe(stack, seed, device)
            whole = (
                compiled("inductor")
                if generates_code
                else compiled("raycompile", **{"raycompile.pieces": "off"})
            )
        except Exception:
            return "invalid program"
        counters.reset()
        try:
            ours = compiled("raycompile", **{"raycompile.pieces": "on"})
        except RuntimeError as error:  # Stock's own limit, for a whole graph with dynamic sizes.
            if "donated buffers" not in str(error) or not raycompile.stats().whole_reasons:
                raise
            return next(iter(raycompile.stats().whole_reasons))
    try:
        _assert_same(ours, whole, eager)
    except AssertionError:
        with contextlib.suppress(AssertionError):
            _assert_same(SimpleNamespace(**vars(ours) | {"order": eager.order}), eager, eager)
            return "stock differs from eager"
        raise
    return next(iter(raycompile.stats().whole_reasons), "cut")


def compare_all(seeds, generates_code, device="cpu"):
    """Seeds whose program even eager or stock refuses do not count. Yields each other with its outcome."""
    for seed in seeds:
        try:
            outcome = compare(seed, generates_code, device)
        except Exception as error:
            outcome = f"FAILED: {type(error).__name__}: {error}\n{source(seed)}"
        if outcome != "invalid program":
            yield seed, outcome


@click.command(help=__doc__)
@click.argument("first", type=int)
@click.argument("count", type=int)
@click.option("--codegen", is_flag=True, help="Compare Inductor's real code, with stock as the whole.")
@click.option("--device", default="cpu")
def main(first, count, codegen, device):
    outcomes = Counter()
    for seed, outcome in itertools.islice(compare_all(itertools.count(first), codegen, device), count):
        outcomes[outcome.partition(":")[0]] += 1
        click.echo(f"{seed}: {outcome}")
    click.echo(dict(outcomes))
    raise SystemExit(bool(outcomes["FAILED"]) or outcomes["cut"] <= count // 2)


if __name__ == "__main__":
    main()
