"""What a cut costs a step, which is to stay within 3% of the whole graph's time and memory.

The estimates use fixed figures for a fast device, never this machine's, so that every rank cuts alike. Work
that they do not know counts as none, which only makes pieces larger.
"""

import math
from typing import NamedTuple

import torch
from torch.fx import Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from raycompile.cut.flow import Flow, name_of, storages_of, tensors_in, value_of, with_subgraphs
from raycompile.cut.split import Segment
from raycompile.graph.caching.fingerprint import is_users_code
from raycompile.graph.caching.registered import is_users_operator


class _Device(NamedTuple):
    flops_per_s: float
    bytes_per_s: float


_GPU = _Device(500e12, 3e12)
_CPU = _Device(2e12, 200e9)

# Times are those of a forward pass. Training takes about three times as long in each of them.
# The host's time to call one more piece, and to run the code for one step, or for one that calls a library.
_CALL_S = 8e-6
_CUDA_GRAPH_CALL_S = 110e-6
# In training, each piece allocates buffers that the whole graph would have taken over from the layer before.
_TRAINING_CALL_S = 25e-6
_BUFFERS_OF_OWN_LINEAR_S = 6e-6
_STEP_S = 4e-6
_HEAVY_STEP_S = 60e-6
_CUDA_GRAPH_GAP_S = 5e-6

# A cut that falls within what would be one kernel has its values written, read and saved once more.
_PASSES_WITHIN_A_KERNEL = 2.5

# The gradients of a value with several readers are summed for a cut, and not within the next kernel.
_PASSES_FOR_A_SUM = 2 / 3

# In training, batch normalization reads its input twice and writes its result.
_PASSES_FOR_BATCH_NORM = 3

_MOST_WRAPPING_STEPS = 4

_ALLOWED_LOSS = 0.025

# A symbolic size counts as each of these in turn, since ranks may first see different ones.
_SYMBOLIC_SIZES = (8, 1024)

_MATMULS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}
"""By name: which argument is the left matrix."""

_ATTENTIONS = {"scaled_dot_product_attention", "flex_attention"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d"}
_HEAVY = {*_MATMULS, *_ATTENTIONS, *_CONVOLUTIONS}
"""Inductor calls a library for these, or a template, and fuses nothing across them."""


def bytes_of(value: object, symbolic_size: int = _SYMBOLIC_SIZES[-1]) -> int:
    return sum(
        _elements(it, symbolic_size, counts_broadcast=False) * it.element_size() for it in tensors_in(value)
    )


def lost_bytes(
    flow: Flow, cut: int, crossing_bytes: float, symbolic_size: int = _SYMBOLIC_SIZES[-1]
) -> float:
    """The memory traffic that a cut adds. A matmul's or a convolution's operand is written anyway."""
    step = next((it for it in flow.steps[cut : cut + _MOST_WRAPPING_STEPS] if not _only_wraps(it)), None)
    if step is None or name_of(step) not in _HEAVY:
        return _PASSES_WITHIN_A_KERNEL * crossing_bytes
    operands = (value_of(it) for it in map(flow.maker, step.all_input_nodes) if it in flow.position)
    result = next(tensors_in(value_of(step)))
    uncast = [it for it in tensors_in(list(operands)) if it.dtype == result.dtype]
    return max(0.0, crossing_bytes - bytes_of(uncast, symbolic_size))


def _only_wraps(step: Node) -> bool:
    """As ``DTensor.from_local`` does. A cut before it is as good, and spares the linker the wrapping."""
    if name_of(step) in _HEAVY or not is_traceable_wrapper_subclass(value_of(step)):
        return False
    return any(storages_of(value_of(step)) == storages_of(value_of(it)) for it in step.all_input_nodes[:1])


def stretches_a_cut(flow: Flow, cut: int, stretch: Segment, uses_cuda_graphs: bool) -> float:
    """How many stretches like this one must lie between cuts like that one. It may be far below 1."""
    return max(_needed(flow, cut, stretch, uses_cuda_graphs, size) for size in _SYMBOLIC_SIZES)


def _needed(flow: Flow, cut: int, stretch: Segment, uses_cuda_graphs: bool, symbolic_size: int) -> float:
    steps = [inner for step in flow.steps[stretch.start : stretch.end] for inner in with_subgraphs(step)]
    is_on_gpu = any(it.is_cuda for node in stretch.inputs for it in tensors_in(value_of(node)))
    device = _GPU if is_on_gpu else _CPU
    heavy = [step for step in steps if name_of(step) in _HEAVY or _looks_like_matmul(step)]
    device_s = sum(_seconds(step, device, symbolic_size) for step in heavy)
    if not device_s:
        return math.inf  # Inductor might fuse all of it across the cut.
    norms = [value_of(step) for step in steps if name_of(step) == "batch_norm"]
    device_s += flow.may_train * _PASSES_FOR_BATCH_NORM * bytes_of(norms, symbolic_size) / device.bytes_per_s

    # What all layers read is in memory anyway, but the gradients of a shared weight must be added up.
    shared = [node for node in stretch.inputs if flow.last_read.get(node, 0) >= stretch.end]
    crossing = [it for it in flow.values if cut in flow.crossed_by(it) and it not in shared]
    lost = lost_bytes(flow, cut, bytes_of(list(map(value_of, crossing)), symbolic_size), symbolic_size)
    if flow.may_train and stretch.start == cut:
        lost += bytes_of([value_of(it) for it in shared if _is_trained(it)], symbolic_size)
    if flow.may_train:
        summed = (it for it in crossing if _is_trained(it) and len(it.users) > 1)
        lost += _PASSES_FOR_A_SUM * bytes_of(list(map(value_of, summed)), symbolic_size)
    lost_s = lost / device.bytes_per_s + _CUDA_GRAPH_GAP_S * (uses_cuda_graphs and is_on_gpu)
    for_device = lost_s / (_ALLOWED_LOSS * device_s)

    # Each piece may save what it has made of a value that all layers read, such as an attention mask.
    copied = bytes_of([value_of(it) for it in shared if it in flow.position], symbolic_size) * flow.may_train
    saved = 2 * bytes_of(list(map(value_of, heavy)), symbolic_size)  # Their operands and their results.
    for_memory = copied / (_ALLOWED_LOSS * saved)

    # A GPU that is behind the host hides the call. Otherwise it must be small beside the rest of the step.
    calls = len(heavy) + len(norms)
    host_s = 0 if uses_cuda_graphs and is_on_gpu else len(steps) * _STEP_S + calls * _HEAVY_STEP_S
    call_s = _CUDA_GRAPH_CALL_S if uses_cuda_graphs and is_on_gpu else _CALL_S
    if flow.may_train and is_on_gpu and not uses_cuda_graphs:
        call_s = _TRAINING_CALL_S + _BUFFERS_OF_OWN_LINEAR_S * sum(name_of(it) not in _HEAVY for it in heavy)
    for_host = call_s / (_ALLOWED_LOSS * (max(host_s, device_s) if is_on_gpu else host_s + device_s))
    if is_on_gpu and device_s > 1.25 * host_s:
        for_host = min(for_host, 2 * call_s / (device_s - 1.25 * host_s))
    return max(for_device, for_memory, for_host)


def _looks_like_matmul(step: Node) -> bool:
    """A library's own linear layer, such as one in float8, is known only by its shapes."""
    is_opaque = is_users_code(step.target) or is_users_operator(step.target) or "autograd" in name_of(step)
    if not is_opaque:
        return False
    tensors = [value_of(it) for it in (step, *step.all_input_nodes[:2])]
    if len(tensors) < 3 or not all(isinstance(it, torch.Tensor) and it.dim() >= 2 for it in tensors):
        return False
    result, left, weight = (list(map(str, it.shape)) for it in tensors)
    return result[:-1] == left[:-1] and sorted(weight) == sorted([left[-1], result[-1]])


def _is_trained(node: Node) -> bool:
    return isinstance(value := value_of(node), torch.Tensor) and bool(value.requires_grad)


def _seconds(step: Node, device: _Device, symbolic_size: int) -> float:
    arguments = [tensor for node in step.all_input_nodes for tensor in tensors_in(value_of(node))]
    result = next(tensors_in(value_of(step)))
    if name_of(step) in _ATTENTIONS:  # Half of the scores may be masked.
        inner = arguments[min(1, len(arguments) - 1)].shape[-2]
    elif name_of(step) in _CONVOLUTIONS:
        inner = math.prod(
            _number(it, symbolic_size) for it in arguments[min(1, len(arguments) - 1)].shape[1:]
        )
    else:
        inner = arguments[min(_MATMULS.get(name_of(step), 0), len(arguments) - 1)].shape[-1]
    flops = 2 * _elements(result, symbolic_size) * _number(inner, symbolic_size)
    return max(flops / device.flops_per_s, bytes_of([*arguments, result], symbolic_size) / device.bytes_per_s)


def _elements(tensor: torch.Tensor, symbolic_size: int, counts_broadcast: bool = True) -> int:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    sizes = (size for size, stride in dims if counts_broadcast or not isinstance(stride, int) or stride)
    return math.prod(_number(size, symbolic_size) for size in sizes)


def _number(size: int | torch.SymInt, symbolic_size: int) -> int:
    if isinstance(size, int):
        return size
    return max(1, int(size.node.expr.xreplace(dict.fromkeys(size.node.expr.free_symbols, symbolic_size))))
