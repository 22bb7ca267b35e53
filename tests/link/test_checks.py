"""Graphs that are hard to cut. No code is generated for them. All that a step changes must match eager."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import raycompile
from raycompile.cut import layouts
from tests.support.pieces import Stack, assert_matches_eager, counts, plan_for, residual, without_codegen

pytestmark = pytest.mark.usefixtures("traced_only")


def whole_reason(model, *inputs):
    without_codegen(model)(*inputs)
    (reason,) = raycompile.stats().whole_reasons
    return reason


def inputs(*more):
    return [torch.randn(4, 8), *more]


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.01, 0.01)


def in_place(stack, index, x):
    y = x @ stack.weights[index]
    y += x
    return torch.nn.functional.relu(y, True)


def in_autocast(stack, index, x):
    with torch.autocast("cpu"):
        y = x @ stack.weights[index]
    return x + y


def attention(stack, index, x):
    with sdpa_kernel(SDPBackend.MATH):
        y = (x @ stack.weights[index])[None, None]
        return x + scaled_dot_product_attention(y, y, y)[0, 0]


LAYERS = {
    "plain": residual,
    "tied weights": lambda stack, index, x: residual(stack, 0, x),
    "in place": in_place,
    "autocast": in_autocast,
    "attention back end": attention,
    "checkpoint": lambda stack, index, x: checkpoint(residual, stack, index, x, use_reentrant=False).sin(),
    "autograd function": lambda stack, index, x: Clip.apply(residual(stack, index, x)),
    "vmap": lambda stack, index, x: torch.vmap(lambda row: residual(stack, index, row))(x),
    "transposed": lambda stack, index, x: (stack.weights[index] @ x.t()).tanh().t(),
    "tuple": lambda stack, index, x: torch.cat((x @ stack.weights[index]).chunk(2, -1)[::-1], -1),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_layers_are_reused(layer):
    assert_matches_eager(Stack(LAYERS[layer], depth=5), without_codegen, inputs(), inputs())
    assert counts()[1] >= 2


@pytest.mark.parametrize(
    "context", [lambda: torch.autocast("cpu"), torch.no_grad], ids=["autocast", "no_grad"]
)
def test_a_mode_around_all_layers_is_set_again_in_each_piece(context):
    class Model(Stack):
        def forward(self, x):
            with context():
                x = super().forward(x)
            return self.first(x.float())

    assert_matches_eager(Model(residual), without_codegen, inputs(), inputs())
    assert counts()[1] >= 2
    assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == (True, False)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_each_layer_writes_its_own_cache(context):
    def layer(stack, index, x, caches, position):
        caches[index].index_copy_(0, position, x.detach())
        return residual(stack, index, x) + caches[index].sum(0)

    with context():
        steps = [inputs([torch.randn(9, 8) for _ in range(4)], torch.arange(4) + it) for it in range(2)]
        assert_matches_eager(Stack(layer), without_codegen, *steps)
    assert counts()[1] >= 2


def test_the_first_layer_is_reused_although_earlier_steps_read_its_cache():
    class Model(Stack):
        def forward(self, x, lengths):
            return super().forward(x + lengths[0].float().sin(), lengths)

    model = Model(lambda stack, index, x, lengths: residual(stack, index, x) * lengths[index].add_(1))
    with torch.no_grad():
        assert_matches_eager(model, without_codegen, inputs([torch.ones(1) for _ in range(4)]))
    assert counts()[1] == 3


def test_no_cut_comes_between_a_value_and_a_write_to_its_view():
    class Model(Stack):
        def forward(self, x):
            total = x * 1
            row = total[0]
            for index in range(4):
                x = residual(self, index, x) + total
                row.add_(x[0])
            return x

    assert_matches_eager(Model(None), without_codegen, inputs())
    assert raycompile.stats().pieces_reused == 0


def test_a_written_input_is_not_saved_for_a_backward_that_follows_the_next_call():
    class Model(Stack):
        def forward(self, x, count):
            count.add_(1)
            return super().forward(x, count)

    model, x = Model(lambda stack, index, x, count: residual(stack, index, x) * count), torch.randn(4, 8)
    compiled, count = without_codegen(model), torch.zeros(8)
    first = compiled(x, count).sum()
    compiled(x, count)
    weights = list(model.weights)
    assert_close(
        torch.autograd.grad(first, weights), torch.autograd.grad(model(x, torch.zeros(8)).sum(), weights)
    )
    assert counts()[1] >= 2


@torch.compiler.allow_in_graph
def bump(total):
    total.add_(1)
    return total.sum()


def test_a_write_by_the_users_own_function_counts_after_a_known_one():
    class Model(Stack):
        def forward(self, x):
            total = x.detach() * 1
            total.mul_(2)
            return super().forward(x, total, total[0])

    model = Model(lambda stack, index, x, total, row: residual(stack, index, x) * bump(total) + row)
    assert_matches_eager(model, without_codegen, inputs(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dynamic", [False, True])
def test_all_layers_may_read_one_slice_of_a_mask(dynamic):
    class Model(Stack):
        def forward(self, x, mask):
            return super().forward(x, mask[1 : len(x) + 1, : len(x)])

    model = Model(lambda stack, index, x, mask: mask @ residual(stack, index, x) / len(x))
    steps = [[torch.randn(rows, 8), torch.randn(16, 16)] for rows in (5, 7)]
    assert_matches_eager(model, lambda it: without_codegen(it, dynamic=dynamic), *steps)
    assert counts()[1] >= 2


def test_inputs_that_overlap_and_are_written_leave_the_graph_whole():
    def layer(stack, index, x, one, other):
        one.add_(1)
        return residual(stack, index, x) + other

    both = torch.zeros(9)
    with torch.no_grad():
        assert whole_reason(Stack(layer), *inputs(both[:8], both[1:])) == "aliased_inputs_are_mutated"


def test_weights_may_lie_in_one_flat_buffer():
    model, flat = (
        Stack(lambda stack, index, x: x + (x @ stack.weights[index].float()).tanh()),
        torch.randn(4, 8, 8),
    )
    for weight, part in zip(model.weights, flat, strict=True):
        weight.data = part
    assert_matches_eager(model, without_codegen, inputs())
    assert counts()[1] >= 2


def test_results_alias_as_in_eager():
    def function(x, weights):
        states, turned = [x], []
        for weight in weights:
            states.append((states[-1] @ weight).tanh() + 1)
            turned.append(states[-1].t())
        return states[1], turned[0], states[-1], states[-1], x[0], x

    x, weights = torch.randn(4, 8), [torch.randn(8, 8) for _ in range(4)]
    found = without_codegen(function)(x, weights)
    assert counts()[1]
    assert_close(found, function(x, weights))
    addresses = [it.untyped_storage().data_ptr() for it in (*found, x)]
    assert [addresses.index(it) for it in addresses] == [0, 0, 2, 2, 4, 4, 4]


@pytest.mark.parametrize("use", [lambda x, side: x + side.detach(), torch.Tensor.expand_as])
def test_a_weight_that_no_gradient_reaches_keeps_none(use):
    class Model(Stack):
        def forward(self, x):
            side = self.first(x)
            for index in range(4):
                x = residual(self, index, x)
            return use(x, side)

    assert_matches_eager(model := Model(None), without_codegen, inputs())
    assert model.first.weight.grad is None


def test_dynamic_shapes_need_one_compile_and_keep_their_guards():
    def layer(stack, index, x, mask):
        doubled = torch.cat([x, x])
        return residual(stack, index, doubled)[: x.shape[0]] * mask / x.shape[0]

    steps = [[torch.randn(rows, 8), torch.randn(rows, 1)] for rows in (3, 5, 7)]
    assert_matches_eager(Stack(layer), lambda it: without_codegen(it, dynamic=True), *steps)
    assert sum(counts()) <= 6
    assert counts()[1] >= 2


def test_the_graph_can_be_retained_and_gradients_accumulate():
    model, x = Stack(residual), torch.randn(4, 8)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    compiled = without_codegen(model)
    first, second = compiled(x).sum(), compiled(x).sum()
    for loss in (first, second, first):
        loss.backward(retain_graph=True)
    assert_close([weight.grad / 3 for weight in model.parameters()], list(expected))


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (
            lambda stack, index, x: torch.ops.aten.set_(residual(stack, index, x).detach(), x.detach()),
            "unknown_side_effect",
        ),
        (lambda stack, index, x: residual(stack, index, x) + x.nonzero().sum(), "sizes_depend_on_data"),
    ],
)
def test_what_stays_whole(layer, reason):
    assert plan_for(Stack(layer), *inputs()) == reason


def test_a_piece_that_fails_costs_only_time(warnings_given, monkeypatch):
    def fail(*_):
        raise AssertionError("a bug")

    monkeypatch.setattr("raycompile.graph.fitting.fit", fail)
    assert_matches_eager(Stack(residual), without_codegen, inputs())
    stats = raycompile.stats()
    assert (
        (stats.pieces_compiled, stats.whole_reasons)
        == (0, stats.fallback_reasons)
        == (0, {"piece_failed": 1})
    )
    assert "a bug" in warnings_given()[0]


@pytest.mark.parametrize(
    "wanted",
    [
        torch.empty(2, 3, 4),
        torch.empty(4, 2, 3).permute(1, 2, 0),
        torch.empty(4, 1, 2).permute(2, 1, 0).expand(2, 3, 4),
    ],
)
def test_a_tensor_in_another_layout_is_copied(wanted):
    layout = layouts.layout_of(wanted)
    given = torch.randn(2, 1, 8)[..., ::2].repeat(1, 3, 1).transpose(0, 1).contiguous().transpose(0, 1)
    found = layouts.in_layout(given, *layout)
    assert (found.stride(), torch.equal(found, given)) == (wanted.stride(), True)
    assert layouts.in_layout(found, *layout) is found
    assert layouts.layout_of(torch.empty(4, 4)[:, :2]) is None


def test_an_unsafe_cut_is_merged_and_the_others_stay():
    @torch.compiler.allow_in_graph
    def without_gradient(x):
        return x.detach() * 2

    class Model(Stack):
        def forward(self, x):
            for index in range(4):
                x = residual(self, index, x)
            unused = self.first(x)
            for index in range(3):
                x = (x @ self.weights[index]).sin() * 2
            for index in range(3):
                x = (x @ self.weights[index]).cos() + x
            return x + without_gradient(unused)

    model = Model(None, depth=4)
    planned = plan_for(model, *inputs()).segments
    assert_matches_eager(model, without_codegen, inputs())
    assert 3 <= sum(counts()) <= len(planned) - 4
