"""An error in a graph that runs eagerly leaves the thread as the user's `with` blocks would."""

import pytest
import torch
from torch._C import _autograd, _functorch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from raycompile.background import eager
from tests.support.eager import Eagerly, is_refused

errors = []


@torch.compiler.allow_in_graph
def fail_if_asked(x):
    if errors:
        raise errors.pop()
    return x.sin()


def state():
    torch.autocast_increment_nesting()
    with forward_ad.dual_level():  # It raises if a level has been left open.
        pass
    return {
        "grad": (torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        "autocast cache": (torch.autocast_decrement_nesting(), torch.is_autocast_cache_enabled()),
        "attention": (torch.backends.cuda.flash_sdp_enabled(), torch._C._get_sdp_priority_order()),
        "functorch": (
            _functorch.get_dynamic_layer_stack_depth(),
            _functorch.get_inplace_requires_grad_allowed(),
        ),
        "hooks": _autograd._saved_tensors_hooks_get_disabled_error_message(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }


def within(block):
    def program(x):
        with block():
            return fail_if_asked(x)

    return program


def deterministic(x):
    torch.use_deterministic_algorithms(True)
    x = fail_if_asked(x)
    torch.use_deterministic_algorithms(False)
    return x


def many_blocks(x):
    with torch.inference_mode():
        y = torch.ones(3)
    with torch.autocast("cpu"), torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", enabled=False):
        return torch.vmap(fail_if_asked)(x + y)


PROGRAMS = {
    "no_grad": within(lambda: torch.no_grad()),
    "inference": within(lambda: torch.inference_mode()),
    "autocast": within(lambda: torch.autocast("cpu", torch.float16, cache_enabled=False)),
    "attention": within(lambda: sdpa_kernel([SDPBackend.MATH], set_priority=True)),
    "hooks": within(lambda: torch.autograd.graph.disable_saved_tensors_hooks("no hooks")),
    "dual level": within(lambda: forward_ad.dual_level()),
    "no forward grad": within(lambda: forward_ad._set_fwd_grad_enabled(False)),
    "deterministic": deterministic,
    "grad": lambda x: torch.func.grad(lambda it: fail_if_asked(it).sum())(x),
    "jvp": lambda x: torch.func.jvp(fail_if_asked, (x,), (x,)),
    "wrapped": lambda x: torch.ops.higher_order.wrap_with_set_grad_enabled(
        False, lambda it: fail_if_asked(it), x
    ),
    "many": many_blocks,
}


def graph_function(program, x):
    """Without Dynamo's wrapper around it, which puts some of the state back by itself."""
    built = []
    torch.compiler.reset()
    torch.compile(program, backend=lambda *it: built.append(eager.build(*it)) or built[0], fullgraph=True)(x)
    return built[0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_error_or_an_interrupt_leaves_no_mode_behind(name):
    function, before = graph_function(PROGRAMS[name], x := torch.randn(3)), state()
    for error in (IndexError, KeyboardInterrupt):
        errors.append(error)
        with pytest.raises(error) as caught:  # The traceback keeps the graph's variables alive.
            function(x)
        assert state() == before
        del caught
        assert state() == before
    assert_close(function(x), tree_leaves(PROGRAMS[name](x)))


def test_the_callers_own_modes_stay_on():
    def program(x):
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return fail_if_asked(x)

    with torch.no_grad(), torch.autocast("cpu"):
        function, before = graph_function(program, x := torch.randn(3)), state()
        errors.append(IndexError)
        with pytest.raises(IndexError):
            function(x)
        assert state() == before


def test_autocast_forgets_its_casts_of_weights():
    def program(weight):
        with torch.autocast("cpu"):
            return fail_if_asked(weight @ weight)

    function = graph_function(program, weight := torch.randn(3, 3, requires_grad=True))
    errors.append(IndexError)
    with pytest.raises(IndexError):
        function(weight)
    weight.detach().add_(1)
    assert_close(function(weight)[0], program(weight))


def test_a_mode_that_the_function_leaves_on_purpose_stays():
    def program(x):
        torch.set_grad_enabled(False)
        return x.sin()

    with torch.enable_grad():
        Eagerly(program)(torch.randn(3))
        assert not torch.is_grad_enabled()


def graph_with(*calls):
    """For steps that Dynamo records only on a machine with a GPU."""
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    for function, *arguments in calls:
        graph.call_function(function, tuple(arguments))
    graph.output((graph.call_function(fail_if_asked, (x,)),))
    return torch.fx.GraphModule({}, graph)


def test_the_current_gpu_is_put_back(monkeypatch):
    def _exchange_device(index):
        devices.append(index)

    devices = [0]
    function = eager.build(graph_with((_exchange_device, 1)), [])
    assert eager.build(graph_with((torch.cuda._exchange_device, 1)), []) is not None
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: devices[-1])
    monkeypatch.setattr(torch.cuda, "set_device", devices.append)
    errors.append(IndexError)
    with pytest.raises(IndexError):
        function(torch.randn(3))
    assert devices == [0, 1, 0]


def test_work_on_another_stream_is_refused():
    def program(x):
        with stream:
            return x.sin()

    stream = torch.Stream(device="cpu")
    assert is_refused(program, torch.randn(3))
    assert eager.build(graph_with((torch.ops.streams.wait_event, 0, 1)), []) is None


def test_a_switch_that_cannot_be_put_back_is_refused():
    assert eager.build(graph_with((torch._C._set_mkldnn_enabled, False)), []) is None
