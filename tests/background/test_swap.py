"""A swap at each moment that could matter. Results are compared with eager's."""

import copy
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.utils import counters as torch_counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import raycompile
from raycompile.background import pending
from raycompile.background.swap import Swap
from raycompile.graph.piece import Piece
from tests.support import kernels
from tests.support.checks import assert_all_built_by_actors
from tests.support.cluster import eventually
from tests.support.families import DEEP_FAMILIES
from tests.support.pieces import Stack, residual, step

pytestmark = pytest.mark.usefixtures("on_cluster")

CLOSE = {"atol": 1e-4, "rtol": 1e-3}


def ours(function, **how):
    return torch.compile(function, backend="raycompile", **how)


def eager_calls():
    return raycompile.stats().eager_calls


def drops(x):
    return torch.nn.functional.dropout(x, 0.5).sin() * x


def assert_gradient_follows_the_mask(output, x):
    (gradient,) = torch.autograd.grad(output.sum(), x) if x.grad is None else (x.grad,)
    assert_close(gradient, ((2 * x).sin() + 2 * x * (2 * x).cos()) * (output != 0))


def test_calls_are_eager_until_the_code_has_come_and_a_store_hit_never_is(new_machine):
    model, x = kernels.mlp(), torch.randn(4, 64)
    compiled, expected = ours(model), kernels.gradients(model, x)

    def runs_compiled():
        before = eager_calls()
        assert_close(kernels.gradients(compiled, x), expected, **CLOSE)
        return eager_calls() == before

    assert not runs_compiled()
    eventually(runs_compiled, 120)
    assert (raycompile.wait(0), raycompile.stats().graphs_remote) == (True, 1)
    assert_all_built_by_actors()

    new_machine()
    assert runs_compiled()
    assert raycompile.stats().graph_cache_hits == 3


@pytest.mark.parametrize("pieces", ["off", "on"])
@pytest.mark.slow
def test_between_a_forward_and_its_backward_while_gradients_accumulate(held, pieces):
    reference, batches = copy.deepcopy(model := Stack(residual)), torch.randn(3, 4, 8)
    compiled = ours(model, options={"raycompile.pieces": pieces})
    compiled(batches[0]).sum().backward()
    earlier = compiled(batches[1])
    with torch.no_grad(), torch.autocast("cpu"):  # The swap must not take these on.
        assert raycompile.wait()
    later = compiled(batches[2])
    (earlier.sum() + later.sum()).backward()
    (expected := reference(batches)).sum().backward()
    assert_close(torch.stack([earlier, later]), expected[1:], **CLOSE)
    assert_close([it.grad for it in model.parameters()], [it.grad for it in reference.parameters()], **CLOSE)
    assert (eager_calls(), "Compiled" in type(later.grad_fn).__name__) == (2, True)
    assert_all_built_by_actors()


def test_a_checkpoint_is_recomputed_by_the_code_that_first_ran_it(held):
    compiled, (x, y) = ours(drops), (torch.rand(99, requires_grad=True) for _ in range(2))
    earlier = checkpoint(compiled, x, use_reentrant=False)
    raycompile.wait()
    later = checkpoint(compiled, y, use_reentrant=False)
    assert_gradient_follows_the_mask(earlier, x)
    assert_gradient_follows_the_mask(later, y)
    assert eager_calls() == 2
    assert_all_built_by_actors()


@pytest.mark.slow
def test_the_recomputation_may_meet_a_newer_graph_of_the_function(held):
    compiled, (x, y) = ours(drops), (torch.rand(size, requires_grad=True) for size in (99, 50))
    earlier = checkpoint(compiled, x, use_reentrant=False)
    compiled(y)
    raycompile.wait()
    assert_gradient_follows_the_mask(earlier, x)


@pytest.mark.parametrize("kind", ["reentrant", "nested"])
@pytest.mark.slow
def test_other_checkpoints_wait_for_the_code(held, kind):
    compiled, x = ours(drops), torch.rand(99, requires_grad=True)
    if kind == "reentrant":
        output = checkpoint(compiled, x, use_reentrant=True)
    else:
        output = checkpoint(lambda x: checkpoint(compiled, x, use_reentrant=False), x, use_reentrant=False)
    output.sum().backward()
    assert_gradient_follows_the_mask(output, x)
    assert eager_calls() == 0
    assert raycompile.stats().fallback_reasons.keys() == {"background_may_be_recomputed"}


def test_a_call_without_gradients_can_be_replayed_with_them(held):
    compiled, x = ours(drops), torch.rand(99, requires_grad=True)
    with torch.random.fork_rng(), torch.no_grad():
        first = compiled(x)
    assert_close(compiled(x), first)
    assert eager_calls() == 0


@pytest.mark.slow
def test_dropout_that_is_turned_off_is_no_obstacle(held):
    layer, x = torch.nn.TransformerEncoderLayer(8, 2, 8).eval(), torch.randn(3, 2, 8)
    with torch.no_grad():
        assert_close(ours(layer)(x), layer(x))
    assert eager_calls() == 1


def test_a_function_mode_is_applied_once(held):
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return (
                function(*args, **kwargs or {}) * 2
                if function is torch.sin
                else function(*args, **kwargs or {})
            )

    x = torch.randn(8)
    with Doubling():
        assert_close(ours(kernels.pointwise)(x), kernels.pointwise(x))
    assert eager_calls() == 1


@pytest.mark.slow
def test_a_thread_that_waits_leaves_the_others_state_alone(held):
    ours(kernels.pointwise)(torch.randn(8))
    with ThreadPoolExecutor(1) as pool:
        waiting, drawn = pool.submit(raycompile.wait), []
        while not waiting.done() or len(drawn) < 9:
            drawn.append(torch.randint(2**62, ()).item())
            time.sleep(0.01)
    drawn.append(torch.randint(2**62, ()).item())
    assert (waiting.result(), len(set(drawn))) == (True, len(drawn))


@pytest.mark.slow
def test_from_several_threads(monkeypatch):
    compiled, x = ours(kernels.pointwise), torch.randn(100)
    loaders, finish = [], Piece.finish
    monkeypatch.setattr(
        Piece, "finish", lambda *args: loaders.append(threading.current_thread()) or finish(*args)
    )
    compiled(x)

    def serve(_):
        eventually(lambda: assert_close(compiled(x), kernels.pointwise(x)) or loaders, 120)
        for _ in range(50):
            assert_close(compiled(x), kernels.pointwise(x))

    with ThreadPoolExecutor(4, "users") as pool:
        list(pool.map(serve, range(4)))
    before = eager_calls()
    compiled(x)
    assert (eager_calls(), [it.name[:5] for it in loaders]) == (before, ["users"])
    assert_all_built_by_actors()


@pytest.mark.slow
def test_the_swap_draws_no_random_number(held):
    ours(drops)(torch.rand(99))
    before = torch.get_rng_state()
    raycompile.wait()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_sizes_that_the_late_code_does_not_fit_are_compiled_again(held):
    """Inductor adds up more than 4,096 values in another way."""

    def total(x):
        return x.sum() * x.softmax(0)

    torch_counters.clear()
    compiled = ours(total, dynamic=True)

    def is_eager(size):
        before = eager_calls()
        assert_close(compiled(x := torch.randn(size)), total(x), **CLOSE)
        return eager_calls() > before

    assert [is_eager(8), is_eager(9000)] == [True, True]
    raycompile.wait()
    assert [is_eager(8), is_eager(30), is_eager(9000)] == [False, False, True]
    raycompile.wait()
    assert [is_eager(9000), is_eager(9999), is_eager(8)] == [False, False, False]
    assert (torch_counters["stats"]["unique_graphs"], raycompile.stats().graphs_remote) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_real_models_before_and_after(held, family):
    make, make_inputs = DEEP_FAMILIES[family]
    reference = copy.deepcopy(model := make().eval())
    compiled = ours(model, options={"raycompile.pieces": "on"})
    for number in range(4):
        inputs = make_inputs()
        assert_close(step(model, compiled, inputs), step(reference, reference, inputs), **CLOSE)
        if number == 1:
            raycompile.wait()
    assert eager_calls() == 2
    assert_all_built_by_actors()


@pytest.mark.parametrize("interrupted", ["_on_result", "_load"])
def test_a_ctrl_c_that_the_program_survives_leaves_the_compile_going(held, monkeypatch, interrupted):
    def interrupt(*_):
        monkeypatch.setattr(Piece, interrupted, original)
        raise KeyboardInterrupt

    original, compiled, x = getattr(Piece, interrupted), ours(kernels.pointwise), torch.randn(8)
    monkeypatch.setattr(Piece, interrupted, interrupt)
    compiled(x)
    with pytest.raises(KeyboardInterrupt):
        raycompile.wait()
    assert raycompile.wait()
    assert_close(compiled(x), kernels.pointwise(x))
    assert (eager_calls(), raycompile.stats().fallback_reasons) == (1, {})


def test_background_and_foreground_runs_find_each_others_graphs(new_machine):
    """The foreground compiles so small a graph here, and the background on an actor."""
    x = torch.randn(8)
    for function, first in ((torch.sin, True), (torch.cos, False)):
        for background in (first, not first):
            new_machine()
            ours(function, options={"raycompile.background": background})(x)
            raycompile.wait()
        assert (raycompile.stats().graph_cache_hits, eager_calls()) == (2, 0)


@pytest.mark.slow
def test_a_graph_that_is_not_called_again_gets_its_turns_from_another(monkeypatch):
    x, advance = torch.randn(8), Swap.advance
    ours(lambda x: x.cos() + 1)(x)
    (seldom,) = pending._current()
    monkeypatch.setattr(Swap, "advance", lambda swap: advance(swap) if swap is seldom else None)
    often = ours(lambda x: x.sin() + 2)
    eventually(lambda: often(x) is not None and not seldom.is_pending, 200)
    assert seldom.compiled is not None
