"""Calls cuBLAS and cuDNN on zeros while this process waits for graph actors, so that the first step need not.

Each library loads at its first call. cuDNN also compiles attention for each shape, forward and backward,
which takes about a second each time. It keeps the result for the calling thread only.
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
    """One for each kind of the graph's operators that uses a library. None of them raises."""
    names = {_ATTENTION, *_SMALL_CALLS}
    for step in all_steps(graph):
        name, result = getattr(step.target, "__name__", ""), step.meta.get("example_value")
        if name in names and isinstance(result, torch.Tensor) and result.device.type == device_type:
            names.remove(name)
            yield functools.partial(_warm_up, step, result)


def _warm_up(step: Node, result: torch.Tensor) -> None:
    try:
        if (name := step.target.__name__) == _ATTENTION:
            like = functools.partial(_like, dtype=result.dtype)
            function, (args, kwargs) = step.target, torch.fx.map_arg((step.args, step.kwargs), like)
        else:
            function, *shapes = _SMALL_CALLS[name]
            args, kwargs = [_Zeros(it, None, result.dtype, result.requires_grad) for it in shapes], {}
        is_capturing = result.is_cuda and torch.cuda.is_current_stream_capturing()
        if not is_capturing and (call := repr((function, result.device, args, kwargs))) not in _made:
            _made.add(call)
            _call(function, result.device, args, kwargs)
    except Exception:
        log.debug("cannot warm up %s", step, exc_info=True)


def _like(node: Node, dtype: torch.dtype) -> _Zeros:
    """``dtype`` is what autocast may have made of a floating input."""
    example = node.meta["example_value"]
    if math.prod(shape := example_sizes(example.shape)) > _MOST_ELEMENTS:
        raise ValueError(f"{node} is too large")
    dtype = dtype if example.is_floating_point() else example.dtype
    return _Zeros(shape, example_sizes(example.stride()), dtype, example.requires_grad)


def _call(function: Any, device: torch.device, args: Sequence[object], kwargs: dict[str, object]) -> None:
    def real(value: object) -> object:
        return value.on(device) if isinstance(value, _Zeros) else value

    # The user's modes and hooks, such as checkpointing's, must not see this call.
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
        torch.autocast(device.type, enabled=False),
        preserve_rng_state(),
    ):
        result = function(*map(real, args), **{name: real(it) for name, it in kwargs.items()})
    if result.requires_grad and not compiled_autograd.compiled_autograd_enabled:
        # Autograd's thread may be waiting for this very compile, so the wait for it has a limit.
        thread = threading.Thread(target=_backward, args=[result], name="raycompile-warmup")
        thread.start()
        thread.join(_BACKWARD_S)


def _backward(result: torch.Tensor) -> None:
    with contextlib.suppress(Exception):
        if result.is_cuda:  # A new thread is on the first GPU, where it must make no context.
            torch.cuda.set_device(result.device)
        # cuBLAS warns if it is the first to use the GPU on autograd's thread.
        result.neg().backward(torch.zeros_like(result))
