"""The calls that spare the first step its libraries' set-up. They are made on the CPU here."""

import threading
import time

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import raycompile
from raycompile.compilation.compilation import Compilation
from raycompile.frontend import pipeline
from raycompile.frontend.warmup import libraries
from raycompile.settings import resolve
from raycompile.tuning import gpu_lease
from tests.support.pieces import without_codegen

pytestmark = pytest.mark.usefixtures("on_cluster", "traced_only")


def attend(x, weight, dropout_p=0.0, first=SDPBackend.CUDNN_ATTENTION):
    query = (x @ weight @ weight).transpose(1, 2)
    with sdpa_kernel([first, SDPBackend.MATH], set_priority=True):
        return scaled_dot_product_attention(query, query, query, dropout_p=dropout_p, is_causal=True)


def inputs():
    return torch.ones(2, 5, 3, 8), torch.ones(8, 8, requires_grad=True)


@pytest.fixture(autouse=True)
def differentiated(monkeypatch):
    """The shape and dtype of each result of a warm-up whose backward has run."""

    def compile_slowly(*args, compile_graph=pipeline._compile_graph):
        gpu_lease.wait_for_other_threads()
        return compile_graph(*args)

    results, backward = [], libraries._backward.__wrapped__  # Its wrapper would hide an error.
    monkeypatch.setattr(pipeline, "_compile_graph", compile_slowly)
    monkeypatch.setattr(
        libraries, "_backward", lambda it: results.append(backward(it) or (it.shape, it.dtype))
    )
    monkeypatch.setattr(libraries, "_cudnns_attention", lambda *it: scaled_dot_product_attention(*it[:6]))
    monkeypatch.setattr(libraries, "_DEVICE_TYPE", "cpu")
    monkeypatch.setattr(libraries, "_made", set())
    monkeypatch.setattr("raycompile.system.machine.has_spare_cores", lambda: True)
    raycompile.configure(force=True)  # `traced_only` asks for one compile thread.
    return results


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_each_kind_is_called_once_and_attention_with_its_own_sizes(differentiated, dropout_p):
    def two_blocks(x, weight):
        return sum(checkpoint(attend, it, weight, dropout_p, use_reentrant=False) for it in (x, -x))

    with torch.autocast("cpu"):
        without_codegen(two_blocks)(*inputs())
    assert differentiated == [((64, 64), torch.bfloat16), ((2, 3, 5, 8), torch.bfloat16)]
    assert not [it for it in threading.enumerate() if it.name.startswith("raycompile-warmup")]


def test_the_calls_go_on_beside_dynamos_tracing(differentiated):
    @torch.compiler.assume_constant_result
    def so_far():
        gpu_lease.wait_for_other_threads()
        return len(differentiated)

    assert without_codegen(lambda *it: (attend(*it).sin(), so_far()))(*inputs())[1] == 2


def test_nothing_is_differentiated_for_inference(differentiated):
    with torch.no_grad():
        without_codegen(attend, dynamic=True)(*inputs())
    assert (len(libraries._made), differentiated) == (2, [])


def test_an_attention_that_is_not_cudnns_is_left_out(differentiated):
    without_codegen(attend)(*inputs(), first=SDPBackend.FLASH_ATTENTION)
    assert differentiated == [((64, 64), torch.float32)]


@pytest.mark.parametrize(("length", "calls"), [(5, 1), (500, 0)])
def test_a_large_attention_is_left_out_even_on_a_small_slice(monkeypatch, length, calls):
    monkeypatch.setattr(libraries, "_MOST_ELEMENTS", 1000)
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
        without_codegen(lambda x: scaled_dot_product_attention(x, x, x))(
            torch.ones(2, 3, length, 8)[:, :, :5]
        )
    assert len(libraries._made) == calls


def test_an_error_waits_for_no_further_call(monkeypatch):
    def fail(x, weight):
        return attend(x, weight) + torch.ones(7)

    made = []
    monkeypatch.setattr(libraries, "_make", lambda call, _: made.append(call) or time.sleep(3))
    with pytest.raises(RuntimeError):
        without_codegen(fail)(*inputs())
    assert (len(libraries._made), len(made)) == (2, 1)


def test_random_numbers_are_left_alone_even_those_drawn_during_tracing(differentiated, monkeypatch):
    @torch.compiler.assume_constant_result
    def drawn():
        time.sleep(0.2)  # A call that has been started is then under way.
        number = torch.rand(()).item()
        has_drawn.set()
        gpu_lease.wait_for_other_threads()
        return number

    def run():
        torch.manual_seed(0)
        compiled = without_codegen(lambda *it: (attend(*it, 0.5).sin(), drawn(), drawn()))
        return compiled(*inputs())[1:], torch.rand(()).item()

    def attention_after_the_draw(zeros, device, on=libraries._Zeros.on):
        assert zeros.strides is None or has_drawn.wait(60)
        return on(zeros, device)

    has_drawn = threading.Event()
    monkeypatch.setattr(libraries._Zeros, "on", attention_after_the_draw)
    with_the_calls = run()
    assert with_the_calls == run()  # No call is made twice.
    assert len(differentiated) == 2


def test_a_timing_waits_for_the_calls(differentiated, monkeypatch):
    @torch.compiler.assume_constant_result
    def at_a_timing():
        with gpu_lease.paused(Compilation(resolve())):
            return len(differentiated)

    make = libraries._make
    monkeypatch.setattr(libraries, "_make", lambda *args: time.sleep(0.3) or make(*args))
    assert without_codegen(lambda *it: (attend(*it).sin(), at_a_timing()))(*inputs())[1] == 2
