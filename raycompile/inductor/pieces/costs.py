"""How many layers a piece must hold for a step to stay within 3% of the whole graph's time and memory.

The estimates use fixed figures for a fast device, never this machine's, so that every rank cuts alike. Work
that they do not know counts as none, which only makes pieces larger.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from raycompile.inductor.pieces.flow import Flow, name_of, tensors_in, value_of, with_subgraphs
from raycompile.inductor.pieces.split import Segment


class _Device(NamedTuple):
    flops_per_s: float
    bytes_per_s: float


_GPU = _Device(700e12, 3e12)
_CPU = _Device(2e12, 200e9)

# Times are those of a forward pass. Training takes about three times as long in each of them.
# The host's time to call one more piece, and to run the code for one step of the graph.
_CALL_S = 110e-6
_STEP_S = 12e-6
_CUDA_GRAPH_GAP_S = 5e-6

_ALLOWED_LOSS = 0.025

# A symbolic size counts as each of these in turn, since ranks may first see different ones.
_SYMBOLIC_SIZES = (8, 1024)

_MATMULS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1}
"""By name: which argument is the left matrix."""

_ATTENTIONS = {"scaled_dot_product_attention", "flex_attention"}


def size_of(steps: Sequence[Node]) -> int:
    """The time that Inductor takes over some steps is about in proportion to this."""
    return sum(1 for step in steps for _ in with_subgraphs(step))


def bytes_of(value: object, symbolic_size: int = _SYMBOLIC_SIZES[-1]) -> int:
    return sum(
        _elements(it, symbolic_size, counts_broadcast=False) * it.element_size() for it in tensors_in(value)
    )


def has_convolution(steps: Sequence[Node]) -> bool:
    """Inductor keeps images channels-last within a graph, and would convert them at each cut."""
    names = (name_of(inner) for step in steps for inner in with_subgraphs(step))
    return any(name.startswith("conv") and name.endswith(("2d", "3d", "olution")) for name in names)


def layers_per_piece(flow: Flow, layer: Segment, uses_cuda_graphs: bool) -> int:
    """A power of two, which does not depend on the model's depth."""
    needed = max(_layers_needed(flow, layer, uses_cuda_graphs, size) for size in _SYMBOLIC_SIZES)
    return 1 << math.ceil(math.log2(min(max(needed, 1), 2**20)))


def _layers_needed(flow: Flow, layer: Segment, uses_cuda_graphs: bool, symbolic_size: int) -> float:
    steps = [inner for step in flow.steps[layer.start : layer.end] for inner in with_subgraphs(step)]
    is_on_gpu = any(it.is_cuda for node in layer.inputs for it in tensors_in(value_of(node)))
    device = _GPU if is_on_gpu else _CPU
    heavy = [step for step in steps if name_of(step) in _MATMULS or name_of(step) in _ATTENTIONS]
    device_s = sum(_seconds(step, device, symbolic_size) for step in heavy)
    if not device_s:
        return math.inf  # Inductor might fuse all of it across the layers.

    # What crosses a cut is written and read once more. So is the gradient of a weight that layers share.
    shared = [node for node in layer.inputs if flow.last_read[node] >= layer.end] if flow.may_train else []
    crossing = {
        node for node in layer.inputs if node in flow.position or (node in shared and _is_trained(node))
    }
    lost_s = 2 * bytes_of(list(map(value_of, crossing)), symbolic_size) / device.bytes_per_s
    for_device = (lost_s + _CUDA_GRAPH_GAP_S * (uses_cuda_graphs and is_on_gpu)) / (_ALLOWED_LOSS * device_s)

    # Each piece may save its own copy of what all layers read, such as an attention mask.
    copied = bytes_of([value_of(node) for node in shared if node in flow.position], symbolic_size)
    for_memory = 2 * copied / (_ALLOWED_LOSS * bytes_of(list(map(value_of, heavy)), symbolic_size))

    # A GPU that is behind the host hides the call. Otherwise it must be small beside the rest of the step.
    host_s = 0 if uses_cuda_graphs and is_on_gpu else len(steps) * _STEP_S
    for_host = _CALL_S / (_ALLOWED_LOSS * (max(host_s, device_s) if is_on_gpu else host_s + device_s))
    if is_on_gpu and device_s > 1.25 * host_s:
        for_host = min(for_host, 2 * _CALL_S / (device_s - 1.25 * host_s))
    return max(for_device, for_memory, for_host)


def _is_trained(node: Node) -> bool:
    return isinstance(value := value_of(node), torch.Tensor) and bool(value.requires_grad)


def _seconds(step: Node, device: _Device, symbolic_size: int) -> float:
    arguments = [tensor for node in step.all_input_nodes for tensor in tensors_in(value_of(node))]
    result = next(tensors_in(value_of(step)))
    if name_of(step) in _ATTENTIONS:  # Half of the scores may be masked.
        inner = arguments[min(1, len(arguments) - 1)].shape[-2]
    else:
        inner = arguments[min(_MATMULS[name_of(step)], len(arguments) - 1)].shape[-1]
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
