"""Calls cuBLAS and cuDNN on zeros during a compile, so that the first step need not.

Each library loads at its first call. cuDNN also compiles attention for each shape, forward and backward,
which takes about a second each time. Another thread finds the result in CUDA's cache folder.
"""

import contextlib
import functools
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import preserve_rng_state
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import _disable_current_modes

from raycompile.torch_api.traits import all_steps, example_sizes

log = logging.getLogger(__name__)

_ATTENTION = "scaled_dot_product_attention"
_CUDNNS_ATTENTION = torch.ops.aten._scaled_dot_product_cudnn_attention.default
_MOST_ELEMENTS = 2**26
_BACKWARD_S = 10.0

# Any small call loads the library. Real sizes would take as much memory as the weights.
_MATMUL = torch.matmul, (64, 64), (64, 64)
_SMALL_CALLS = {
    "linear": _MATMUL,
    "addmm": _MATMUL,
    "matmul": _MATMUL,
    "conv2d": (torch.conv2d, (2, 64, 8, 8), (64, 64, 3, 3)),
}


class _Zeros(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int] | None
    dtype: torch.dtype
    requires_grad: bool

    def on(self, device: torch.device) -> torch.Tensor:
        tensor = (
            torch.empty(self.shape, dtype=self.dtype, device=device)
            if self.strides is None
            else torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)
        )
        tensor.untyped_storage().fill_(0)
        return tensor.requires_grad_(self.requires_grad)


_made: set[str] = set()
"""The calls so far."""


def calls(graph: GraphModule, device_type: str = "cuda") -> Iterator[Callable[[], None]]:
    """To fill a wait: one for each kind of operator in Dynamo's graph that uses a library. None raises."""
    names = {_ATTENTION, *_SMALL_CALLS}
    for step in all_steps(graph):
        name, result = getattr(step.target, "__name__", ""), step.meta.get("example_value")
        if name in names and isinstance(result, torch.Tensor) and result.device.type == device_type:
            names.remove(name)
            yield functools.partial(_warm_up, step, result)


@contextlib.contextmanager
def attention_meanwhile(graph: GraphModule, trains: bool) -> Iterator[None]:
    """A thread has cuDNN compile the attention of this ATen graph, while the block generates its code."""
    steps = graph.graph.find_nodes(op="call_function", target=_CUDNNS_ATTENTION)
    with contextlib.ExitStack() as stack:
        if (step := max(steps, key=_prepares_a_backward, default=None)) is not None:
            with _only_a_hint():
                device = step.meta["val"][0].device
                args, kwargs = torch.fx.map_arg((step.args, step.kwargs), lambda it: _like(it.meta["val"]))
                trains &= _prepares_a_backward(step)
                args = (*(it._replace(requires_grad=trains) for it in args[:3]), *args[3:])
                if call := _new_call(_CUDNNS_ATTENTION, device, args, kwargs):
                    stack.enter_context(preserve_rng_state())  # Both threads save and restore that.
                    stack.callback(_in_a_thread(device, call).join)
        yield


def _prepares_a_backward(attention: Node) -> bool:
    """Its fifth argument is ``compute_log_sumexp``, which is off in frozen layers."""
    return bool(attention.args[4])


@contextlib.contextmanager
def _only_a_hint() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.debug("cannot warm a library up", exc_info=True)


@_only_a_hint()
def _warm_up(step: Node, result: torch.Tensor) -> None:
    def like(node: Node) -> _Zeros:
        return _like(node.meta["example_value"], autocast=result.dtype)

    if (name := step.target.__name__) == _ATTENTION:
        function, (args, kwargs) = step.target, torch.fx.map_arg((step.args, step.kwargs), like)
    else:
        function, *shapes = _SMALL_CALLS[name]
        args, kwargs = [_Zeros(it, None, result.dtype, result.requires_grad) for it in shapes], {}
    if call := _new_call(function, result.device, args, kwargs):
        call()


def _like(example: torch.Tensor, autocast: torch.dtype | None = None) -> _Zeros:
    """``autocast`` is what may have become of a floating input."""
    if math.prod(shape := example_sizes(example.shape)) > _MOST_ELEMENTS:
        raise ValueError("an input is too large")
    dtype = autocast if autocast and example.is_floating_point() else example.dtype
    return _Zeros(shape, example_sizes(example.stride()), dtype, example.requires_grad)


def _new_call(
    function: Any, device: torch.device, args: Sequence[object], kwargs: dict[str, object]
) -> Callable[[], None] | None:
    """None if it has been made before, or cannot be made now. Any thread may make it."""
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if is_capturing or (name := repr((function, device, args, kwargs))) in _made:
        return None
    _made.add(name)
    is_in_backward = torch._C._current_graph_task_id() != -1
    may_differentiate = not (is_in_backward or compiled_autograd.compiled_autograd_enabled)
    return functools.partial(_call, function, device, args, kwargs, may_differentiate)


def _call(
    function: Any,
    device: torch.device,
    args: Sequence[object],
    kwargs: dict[str, object],
    may_differentiate: bool,
) -> None:
    def real(value: object) -> object:
        return value.on(device) if isinstance(value, _Zeros) else value

    # The user's modes and hooks, such as checkpointing's, must not see this call.
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        torch._C._DisableAutocast(),  # Leaving torch.autocast would clear every thread's cast weights.
        preserve_rng_state(),
    ):
        result = function(*map(real, args), **{name: real(it) for name, it in kwargs.items()})
    result = result[0] if isinstance(result, tuple) else result
    if result.requires_grad and may_differentiate:
        # Autograd's thread may be waiting for this very compile, so the wait for it has a limit.
        _in_a_thread(device, functools.partial(_backward, result)).join(_BACKWARD_S)


def _backward(result: torch.Tensor) -> None:
    # cuBLAS warns if it is the first to use the GPU on autograd's thread.
    result.neg().backward(torch.zeros_like(result))


def _in_a_thread(device: torch.device, work: Callable[[], None]) -> threading.Thread:
    @_only_a_hint()
    def run() -> None:
        if device.type == "cuda":  # A new thread is on the first GPU, where it must make no context.
            torch.cuda.set_device(device)
        work()

    (thread := threading.Thread(target=run, name="raycompile-warmup")).start()
    return thread
