"""Puts back what the steps of Dynamo's graph have switched, when an error ends the graph half way.

Dynamo records a ``with`` block, such as ``no_grad``, as one step that enters it and one that leaves it.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch._C import _autograd, _functorch
from torch.fx import Graph, Node
from torch.nn import attention

Restore = Callable[[], object]


def _save_functorch_layers() -> Restore:
    depth = _functorch.get_dynamic_layer_stack_depth()

    def restore() -> None:
        # torch's own function for this pops a layer of ``grad`` or ``jvp`` twice on some versions.
        while _functorch.get_dynamic_layer_stack_depth() > depth:
            transform = _functorch.peek_interpreter_stack().key().name.lower()
            getattr(_functorch, f"_{transform}_decrement_nesting")()

    return restore


def _save_inplace_requires_grad() -> Restore:
    is_allowed = _functorch.get_inplace_requires_grad_allowed()
    return functools.partial(_functorch.set_inplace_requires_grad_allowed, is_allowed)


def _save_dual_level() -> Restore:
    """Levels of forward AD do not nest, so the only one is 0. torch cannot say whether a step opened it."""
    is_callers_level = torch.autograd.forward_ad._current_level >= 0

    def restore() -> None:
        if not is_callers_level:
            with contextlib.suppress(RuntimeError):
                torch._C._exit_dual_level(0)

    return restore


def _save_forward_grad_mode() -> Restore:
    return functools.partial(torch._C._set_fwd_grad_enabled, torch._C._is_fwd_grad_enabled())


def _save_hook_ban() -> Restore:
    if (message := _autograd._saved_tensors_hooks_get_disabled_error_message()) is None:
        return functools.partial(_autograd._saved_tensors_hooks_enable)
    return functools.partial(_autograd._saved_tensors_hooks_disable, message, False)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _save_autocast() -> Restore:
    devices = torch._C._autocast_supported_devices()
    modes = [(it, torch.is_autocast_enabled(it), torch.get_autocast_dtype(it)) for it in devices]
    depth, caches = _autocast_depth(), torch.is_autocast_cache_enabled()

    def restore() -> None:
        for device, is_enabled, dtype in modes:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(caches)
        excess = _autocast_depth() - depth
        for _ in range(abs(excess)):
            torch.autocast_decrement_nesting() if excess > 0 else torch.autocast_increment_nesting()
        if depth == 0:
            torch.clear_autocast_cache()  # Its casts of weights would be stale after the optimizer's step.

    return restore


def _save_attention_backends() -> Restore:
    backends, order = attention._cur_sdpa_kernel_backends(), torch._C._get_sdp_priority_order()

    def restore() -> None:
        attention._sdpa_kernel(backends)
        torch._C._set_sdp_priority_order(order)

    return restore


def _save_determinism() -> Restore:
    return functools.partial(
        torch._C._set_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def _save_device() -> Restore:
    if not torch.cuda.is_initialized():
        return lambda: None
    return functools.partial(torch.cuda.set_device, torch.cuda.current_device())


def _save_grad_mode() -> Restore:
    return functools.partial(torch._C._set_grad_enabled, torch.is_grad_enabled())


# Each kind of state, with a pattern for the names of the steps that change it.
_SAVERS: dict[Callable[[], Restore], str] = {
    _save_functorch_layers: "_(grad|jvp|vmap)_(in|de)crement_nesting",
    _save_inplace_requires_grad: "set_inplace_requires_grad_allowed",
    _save_dual_level: "_(enter|exit)_dual_level",
    _save_forward_grad_mode: "_set_fwd_grad_enabled",
    _save_hook_ban: "_saved_tensors_hooks_(dis|en)able",
    _save_autocast: "_(enter|exit)_autocast|set_autocast_.*|autocast_(in|de)crement_nesting",
    _save_attention_backends: "_sdpa_kernel",
    _save_determinism: "_set_deterministic_algorithms",
    _save_device: "_(maybe_)?exchange_device|_cuda_(maybeE|e)xchangeDevice",
    _save_grad_mode: "_set_grad_enabled|wrap_with_set_grad_enabled",
}
_RESTORED = re.compile("|".join([*_SAVERS.values(), "_(enter|exit)_inference_mode"]))
_SWITCHES_STATE = re.compile("_?(cuda_)?(set|enable|disable|allow|enter|exit|push|pop)[_A-Z].*")


def can_run(step: Node) -> bool:
    """False for a step that needs another stream or memory pool, or switches what cannot be put back."""
    # ``with stream:`` leaves no step, only a note on each step inside it for the compiler to act on.
    if "stream" in (step.meta.get("custom") or {}) or str(step.target).startswith(("streams.", "mempool.")):
        return False
    name = _function_name(step)
    if not _SWITCHES_STATE.fullmatch(name) or _RESTORED.fullmatch(name):
        return True
    return any(isinstance(it.meta.get("example_value"), torch.Tensor) for it in step.all_input_nodes)


def _function_name(node: Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def enter_inference_mode(blocks: list[Any], mode: bool) -> object:
    """Runs in place of Dynamo's step. Only the object that entered inference mode can leave it."""
    blocks.append(block := torch._C._InferenceMode(mode))
    block.__enter__()
    return block


def restoring_on_error(forward: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """``forward`` takes a list for ``enter_inference_mode``, and then the graph's inputs.

    A call saves only the kinds of state that the graph has steps for.
    """
    names = set(map(_function_name, graph.nodes))
    savers = [save for save, steps in _SAVERS.items() if any(re.fullmatch(steps, it) for it in names)]

    def run(*inputs: object) -> Any:
        restores = [save() for save in savers]
        inference_blocks: list[Any] = []
        try:
            return forward(inference_blocks, *inputs)
        except BaseException:
            # These go first: leaving one sets other modes to what they were as it was entered.
            for block in reversed(inference_blocks):
                block.__exit__(None, None, None)  # It does nothing if the graph has left the block.
            for restore in restores:
                restore()
            raise

    return run


def for_subgraph(forward: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """Like ``restoring_on_error``, for code that a backward pass may run, outside the graph's own call.

    There ``checkpoint`` stops a block early by raising an error. And the step that leaves ``sdpa_kernel``
    sets the back ends that were in force around the forward pass, which may since have changed.
    """
    function = restoring_on_error(forward, graph)
    if not graph.find_nodes(op="call_function", target=attention._sdpa_kernel):
        return function

    def run(*inputs: object) -> Any:
        restore = _save_attention_backends()
        try:
            return function(*inputs)
        finally:
            restore()

    return run
