"""Checkpointed blocks and autograd functions keep eager's gradients and eager's memory before the swap."""

import copy
import functools
import gc
import inspect

import pytest
import torch
from torch._dynamo.variables.misc import AutogradFunctionContextVariable
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import raycompile
from tests.support.eager import Eagerly, assert_like_eager, is_refused, training_step

CHECKPOINT, FUNCTION = "tag_activation_checkpoint", "autograd_function_apply"
KEEP_PRODUCTS = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])


def matrices():
    return [torch.randn(16, 16, requires_grad=True) for _ in range(2)]


class Allocations(TorchDispatchMode):
    """Follows the storage of each matrix that is computed within it."""

    def __init__(self):
        super().__init__()
        self.storages = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.ndim == 2:
            self.storages.add(StorageWeakRef(result.untyped_storage()))
        return result

    @classmethod
    def ignore_compile_internals(cls):
        return True  # Otherwise Dynamo would skip the function.

    def alive(self):
        return sum(not it.expired() for it in self.storages)


def matrices_kept(function, inputs):
    """How many are alive after the forward pass and after the backward pass, with the collector off."""
    function(*inputs)
    gc.disable()
    try:
        with Allocations() as allocations:
            output = function(*inputs)
        after_forward = allocations.alive()
        output.sum().backward()
        return after_forward, allocations.alive()
    finally:
        gc.enable()


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.factor = 3
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor * ctx.saved_tensors[0] ** 2


def block(x, weight):
    return dropout((x @ weight).sin(), 0.5).cos()


def nested(x, weight):
    return checkpoint(
        block, checkpoint(block, x.sin(), weight, use_reentrant=False), weight, use_reentrant=False
    )


def with_function(x, weight):
    return Cube.apply(block(x, weight)).sin()


@torch.compiler.nested_compile_region
def region(x, weight):
    return (x @ weight).sin()


BLOCKS = {
    "plain": (block, {"use_reentrant": False}),
    "reentrant": (block, {"use_reentrant": True}),
    "selective": (block, {"use_reentrant": False, "context_fn": KEEP_PRODUCTS}),
    "no early stop": (block, {"use_reentrant": False, "early_stop": False}),
    "nested": (nested, {"use_reentrant": False}),
    "autograd function": (with_function, {"use_reentrant": False}),
    "region": (lambda *it: dropout(region(*it)), {"use_reentrant": False, "context_fn": KEEP_PRODUCTS}),
}


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_checkpoint_has_eagers_gradients_and_memory(kind):
    body, options = BLOCKS[kind]

    def model(x, weight):
        return checkpoint(body, checkpoint(body, x, weight, **options), weight, **options)

    assert_like_eager(model, *matrices(), through=CHECKPOINT)
    assert matrices_kept(Eagerly(model), matrices()) == matrices_kept(model, matrices())


def test_the_operator_for_functionalized_random_numbers_is_a_checkpoint_too():
    def model(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False)

    with torch._functorch.config.patch(functionalize_rng_ops=True):
        assert_like_eager(model, *matrices(), through="wrap_activation_checkpoint")


def test_the_random_state_is_preserved_even_unasked_as_in_compiled_code():
    def model(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False, preserve_rng_state=False)

    inputs = matrices()
    assert_close(training_step(Eagerly(model), inputs), training_step(block, inputs))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpointed_block_may_update_its_buffers(is_reentrant):
    def trained(wrap):
        torch.manual_seed(0)
        layers = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout())
        model = wrap(lambda x: checkpoint(layers, x, use_reentrant=is_reentrant))
        return (
            training_step(model, matrices()[:1]),
            layers.state_dict(),
            [it.grad for it in layers.parameters()],
        )

    assert_close(trained(Eagerly), trained(lambda it: it))


def test_saved_tensor_hooks_get_a_checkpoints_input_but_not_its_weights():
    layer, packed = torch.nn.Linear(16, 3), []
    model = Eagerly(lambda x: checkpoint(layer, x, use_reentrant=False))
    model(x := torch.randn(5, 16))
    with torch.autograd.graph.saved_tensors_hooks(lambda it: packed.append(it.shape) or it, lambda it: it):
        model(x)
    assert [it for it in packed if it.numel()] == [x.shape]


def test_recomputing_that_stops_early_leaves_no_mode_on():
    def body(x, weight):
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu"):
            return (x @ weight).sin() + 1

    def model(x, weight):
        return checkpoint(body, x, weight, use_reentrant=False)

    assert_like_eager(model, *matrices(), through="_sdpa_kernel")
    assert torch.backends.cuda.flash_sdp_enabled()
    torch.autocast_increment_nesting()
    assert torch.autocast_decrement_nesting() == 0


def test_recomputing_does_not_bring_back_the_attention_back_ends_of_the_forward_pass():
    def body(x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            x = x.sin()
        return x.cos()

    with sdpa_kernel(SDPBackend.MATH):
        output = Eagerly(lambda x: checkpoint(body, x, use_reentrant=True))(matrices()[0])
    output.sum().backward()
    assert torch.backends.cuda.flash_sdp_enabled()


def test_an_autograd_function_frees_what_it_saved():
    def model(x, weight):
        return Cube.apply(Cube.apply(x @ weight))

    assert matrices_kept(Eagerly(model), matrices()) == matrices_kept(model, matrices())


def test_an_autograd_function_notices_that_what_it_saved_has_changed():
    output = Eagerly(lambda x: Cube.apply(x))(x := matrices()[0] * 1)
    x.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_an_autograd_function_can_be_differentiated_twice():
    def second_derivative(function):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return torch.autograd.grad(first.sum(), x)

    x = matrices()[0]
    assert_close(second_derivative(Eagerly(lambda x: Cube.apply(x))), (6 * x,))


class ScaleAndSign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, unused):
        ctx.sign = sign = x.sign()
        ctx.rows = x.shape[0]
        ctx.mark_non_differentiable(sign)
        return x * 2, sign

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * ctx.sign * ctx.rows, None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


class WideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_output_grad_dtype(torch.float32)
        return x.bfloat16()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_an_autograd_function_keeps_its_attributes_and_outputs_without_gradients():
    assert_like_eager(lambda *it: ScaleAndSign.apply(*it), *matrices(), through=FUNCTION, dynamic=True)


def dynamo_traces(method):
    return f'"{method}"' in inspect.getsource(AutogradFunctionContextVariable)


@pytest.mark.skipif(not dynamo_traces("mark_dirty"), reason="this Dynamo leaves it out of its graph")
def test_an_autograd_function_may_change_its_input():
    def model(x):
        DoubleInPlace.apply(y := x.sin())
        return y

    assert_like_eager(model, matrices()[0], through=FUNCTION)


@pytest.mark.skipif(not dynamo_traces("set_output_grad_dtype"), reason="this Dynamo cannot trace it")
def test_an_autograd_function_chooses_the_type_of_its_gradient():
    gradient = torch.randn(16, 16)
    output = Eagerly(lambda x: WideGradient.apply(x))(x := matrices()[0])
    assert_close(torch.autograd.grad(output, x, gradient), (gradient,))


def test_an_autograd_function_under_a_functorch_transform_is_refused():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.sin()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0].cos()

    assert is_refused(torch.func.grad(lambda x: Sine.apply(x * 2).sum()), torch.randn(3))


def test_a_backward_pass_that_switches_grad_mode_is_refused():
    class Switching(Cube):
        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                return gradient * 2

    assert is_refused(lambda x: Switching.apply(x), matrices()[0])


def test_a_checkpoint_within_control_flow_is_refused():
    def branch(x):
        return checkpoint(torch.sin, x, use_reentrant=False)

    assert is_refused(lambda x: torch.cond(x.sum() > 0, branch, torch.cos, (x,)), torch.randn(3))


def test_a_hugging_face_model_with_dropout_has_eagers_gradients():
    transformers = pytest.importorskip("transformers")
    sizes = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 32, "n_positions": 8}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes, resid_pdrop=0.3, use_cache=False)).train()
    model.gradient_checkpointing_enable()
    reference, tokens = copy.deepcopy(model), torch.randint(32, (2, 8))
    ours = Eagerly(model, fullgraph=False)

    def trained(function, module):
        torch.manual_seed(0)
        (output := function(tokens).last_hidden_state).sin().sum().backward()
        return output, [it.grad for it in module.parameters()]

    assert_close(trained(ours, model), trained(reference, reference))
    assert CHECKPOINT in ours.steps


@pytest.mark.slow
@pytest.mark.usefixtures("on_cluster", "held")
def test_a_checkpointed_model_runs_eagerly_until_its_swap():
    def model(x):
        return checkpoint(lambda it: dropout(it * it, 0.5), x, use_reentrant=False)

    compiled = torch.compile(model, backend="raycompile")
    for _ in ("before", "after"):
        output = compiled(x := torch.rand(200, requires_grad=True))
        assert_close(torch.autograd.grad(output.sum(), x)[0] * x, 2 * output)
        assert raycompile.wait()
    assert (raycompile.stats().eager_calls, raycompile.stats().fallback_reasons) == (1, {})
