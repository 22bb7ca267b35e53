"""Calls cuBLAS and cuDNN on zeros, on a thread, while the compile goes on. The first step then need not.

Each library loads at its first call. cuDNN also compiles attention for each shape, forward and backward,
which takes about a second each time. Another thread finds the result in CUDA's cache folder.
"""

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch._dynamo import compiled_autograd
from torch._dynamo.utils import preserve_rng_state
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends

from raycompile.frontend.warmup.hints import only_a_hint
from raycompile.report import activity
from raycompile.torch_api.traits import example_sizes, plain_tensors
from raycompile.tuning import gpu_lease

_DEVICE_TYPE = "cuda"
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


class _Call(NamedTuple):
    function: Callable[..., torch.Tensor]
    device: torch.device
    args: Sequence[object]
    is_random: bool = False


_made: set[str] = set()
"""The calls so far."""


class LibraryWarmup:
    """For one frame. Its calls end with the frame, to keep them from a step or a CUDA graph's capture."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "raycompile-warmup")
        self._random_calls: list[_Call] = []

    def start_for(self, target: object, args: Sequence[Any], kwargs: dict[str, Any], result: object) -> None:
        """Dynamo has just made this call on fake tensors. Most use no library, or none in a new way."""
        if (call := _call_like(target, args, kwargs, result)) is None or (name := repr(call)) in _made:
            return
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        _made.add(name)
        if call.is_random:
            self._random_calls.append(call)
        else:
            self._start(call)

    @contextlib.contextmanager
    def making_random_calls(self) -> Iterator[None]:
        """They wait until the graph is traced, since tracing may draw the weights of a lazy module."""
        if not self._random_calls:
            yield
            return
        # Both threads save and restore the random state, so it may be either's until they have met.
        with preserve_rng_state():
            try:
                while self._random_calls:
                    self._start(self._random_calls.pop(0))
                yield
            finally:
                self.finish()

    def finish(self) -> None:
        """A call that has not begun is left to the step."""
        with activity.waiting("cuBLAS and cuDNN"):
            self._thread.shutdown(cancel_futures=True)

    @only_a_hint()
    def _start(self, call: _Call) -> None:
        is_in_backward = torch._C._current_graph_task_id() != -1
        may_differentiate = not (is_in_backward or compiled_autograd.compiled_autograd_enabled)
        gpu_lease.hold_timings_until(self._thread.submit(_make, call, may_differentiate))


def _call_like(target: object, args: Sequence[Any], kwargs: dict[str, Any], result: object) -> _Call | None:
    if (name := getattr(target, "__name__", "")) != _ATTENTION and name not in _SMALL_CALLS:
        return None
    if not isinstance(result, torch.Tensor) or result.device.type != _DEVICE_TYPE:
        return None
    if name == _ATTENTION:
        # The choice must be read now, since `sdpa_kernel` changes it for all threads.
        is_cudnns = _cur_sdpa_kernel_backends(with_priority=True)[0] == SDPBackend.CUDNN_ATTENTION
        return _attention_like(result, *args, **kwargs) if is_cudnns else None
    function, *shapes = _SMALL_CALLS[name]
    return _Call(
        function, result.device, [_Zeros(it, None, result.dtype, result.requires_grad) for it in shapes]
    )


def _attention_like(
    result: torch.Tensor,
    /,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> _Call:
    """The other parameters are those of ``scaled_dot_product_attention``."""
    tensors = [it if it is None else _zeros_like(it, result) for it in (query, key, value, attn_mask)]
    numbers = [getattr(getattr(it, "node", None), "hint", it) for it in (dropout_p, is_causal, scale)]
    return _Call(_cudnns_attention, result.device, [*tensors, *numbers, enable_gqa], bool(numbers[0]))


def _zeros_like(argument: torch.Tensor, result: torch.Tensor) -> _Zeros:
    """The result shows what autocast and ``no_grad`` have made of it. A mask gets that dtype too."""
    local = next(plain_tensors(argument))
    shape, strides = example_sizes(local.shape), example_sizes(local.stride())
    if max(math.prod(shape), *map(operator.mul, shape, strides)) > _MOST_ELEMENTS:  # It may be a slice.
        raise ValueError("an input is too large")
    return _Zeros(shape, strides, result.dtype, argument.requires_grad and result.requires_grad)


def _cudnns_attention(*args: Any) -> torch.Tensor:
    *tensors, dropout_p, is_causal, scale, enable_gqa = args
    if not can_use_cudnn_attention(SDPAParams(*tensors, dropout_p, is_causal, enable_gqa)):
        raise ValueError("cuDNN has no such attention")
    trains = any(it.requires_grad for it in tensors[:3])
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    return attend(*tensors, trains, dropout_p, is_causal, scale=scale)[0]


@only_a_hint()
def _make(call: _Call, may_differentiate: bool) -> None:
    """The user's modes and hooks belong to their thread, so they do not see this."""
    _use(call.device)
    with preserve_rng_state() if call.is_random else contextlib.nullcontext():
        result = call.function(*(it.on(call.device) if isinstance(it, _Zeros) else it for it in call.args))
    if result.requires_grad and may_differentiate:
        # Autograd's thread may be waiting for this very compile, so the wait for it has a limit.
        (thread := threading.Thread(target=_backward, args=[result], name="raycompile-warmup")).start()
        thread.join(_BACKWARD_S)


@only_a_hint()
def _backward(result: torch.Tensor) -> None:
    _use(result.device)
    # cuBLAS warns if it is the first to use the GPU on autograd's thread.
    result.neg().backward(torch.zeros_like(result))


def _use(device: torch.device) -> None:
    """A new thread is on the first GPU, where it must make no context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
