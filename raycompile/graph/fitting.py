"""Changes a traced piece so that its code fits between its neighbours' as it would within the whole graph."""

import copy
import itertools
from collections.abc import Iterable

import torch
from torch._functorch._aot_autograd.aot_autograd_result import serialize_graph_module
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta
from torch._prims_common import make_channels_last_strides_for
from torch.fx import GraphModule, Node

from raycompile.graph import piece_facts
from raycompile.graph.aten import AtenGraph
from raycompile.graph.request import Linking
from raycompile.torch_api.types import AutogradEntry


def fit(entry: AutogradEntry, forward: AtenGraph, backward: AtenGraph | None, linking: Linking) -> None:
    """Call this in the graphs' fake mode."""
    _take_seeds_as_input(entry, forward, backward)
    if backward is not None:
        _save_old_values(entry, forward)
    forward.choose_layout(linking.prefers_channels_last)
    # Before torch 2.16, a subgraph such as torch.cond's takes its parent's donated inputs for its own.
    if backward is not None and any(isinstance(it, GraphModule) for it in backward.module.children()):
        _keep_inputs(backward, backward.donated or ())
    if entry.maybe_subclass_meta is None and not entry.runtime_metadata.num_mutated_inp_runtime_indices:
        _lay_out_images(entry, forward, backward, linking)
        if backward is not None:
            _lay_out_gradients(forward, backward, linking)
            _save_images_for_masks(entry, forward, backward, linking)


def _take_seeds_as_input(entry: AutogradEntry, forward: AtenGraph, backward: AtenGraph | None) -> None:
    """The linker draws the seeds of all pieces in one call, as stock does, and gives each its slice."""
    graph = forward.module.graph
    for draw in piece_facts.seed_draws(forward):
        count = draw.args[0]
        unaligned = torch.empty(count + 1, dtype=torch.int64, device=draw.meta["val"].device)[1:]
        with graph.inserting_before(next(it for it in graph.nodes if it.op != "placeholder")):
            seeds = graph.placeholder("seeds")
        seeds.meta["val"] = unaligned
        forward.inputs.append(unaligned)
        draw.replace_all_uses_with(seeds)
        graph.erase_node(draw)
        forward.module.recompile()
        if backward is not None and seeds in forward.outputs:
            position = _in_backward(entry, forward, forward.outputs.index(seeds))
            backward.inputs[position] = unaligned
            _keep_inputs(backward, [position])


def _save_old_values(entry: AutogradEntry, forward: AtenGraph) -> None:
    """AOTAutograd may save an input that the graph then overwrites, which gives wrong gradients.

    The linker copies such an input for the other pieces that read it, and so all pieces agree with eager.
    """
    graph, outputs = forward.module.graph, list(forward.outputs)
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    written = {_storage(it.args[0]) for it in writes}
    for position in range(len(outputs) - entry.num_fw_outs_saved_for_bw, len(outputs)):
        if writes and _storage(saved := outputs[position]) in written and saved < writes[0]:
            with graph.inserting_before(writes[0]):
                outputs[position] = graph.call_function(torch.ops.aten.clone.default, (saved,))
            outputs[position].meta["val"] = saved.meta["val"].clone()
    if outputs != list(forward.outputs):
        graph.output_node().args = (tuple(outputs),)
        forward.module.recompile()


def _storage(node: Node) -> int | None:
    return value.untyped_storage()._cdata if isinstance(value := node.meta.get("val"), torch.Tensor) else None


def _in_backward(entry: AutogradEntry, forward: AtenGraph, output: int) -> int:
    """Which of the backward graph's inputs this saved tensor is."""
    first_saved = len(forward.outputs) - entry.num_fw_outs_saved_for_bw
    return int(entry.runtime_metadata.num_symints_saved_for_bw + output - first_saved)


def _save_images_for_masks(
    entry: AutogradEntry, forward: AtenGraph, backward: AtenGraph, linking: Linking
) -> None:
    """A ReLU that ends a piece saves a mask, though the next convolution saves its result anyway."""
    images, graph = [forward.outputs[it] for it in linking.image_outputs], backward.module.graph
    results = forward.outputs[: len(forward.outputs) - entry.num_fw_outs_saved_for_bw]
    for output, mask in enumerate(forward.outputs):
        is_mask = getattr(mask, "target", None) is torch.ops.aten.le.Scalar and mask.args[0] in images
        if not is_mask or mask in results or isinstance(mask.args[1], Node):
            continue
        saved = graph.find_nodes(op="placeholder")[position := _in_backward(entry, forward, output)]
        with graph.inserting_before(next(it for it in graph.nodes if it.op != "placeholder")):
            again = graph.call_function(mask.target, (saved, mask.args[1]))
        saved.replace_all_uses_with(again, lambda user, again=again: user is not again)
        again.meta = dict(saved.meta)
        image = torch.empty_like(mask.args[0].meta["val"], memory_format=torch.channels_last)
        saved.meta, backward.inputs[position] = {"val": image}, image
        _keep_inputs(backward, [position])
        forward.module.graph.output_node().replace_input_with(mask, mask.args[0])
        forward.module.recompile()
        backward.module.recompile()
        with torch._subclasses.fake_tensor.unset_fake_temporarily():  # Compiled autograd runs this copy.
            entry.serialized_bw_module = serialize_graph_module(copy.deepcopy(backward.module))


def _keep_inputs(backward: AtenGraph, positions: Iterable[int]) -> None:
    """AOTAutograd's metadata holds the same list."""
    if backward.donated:
        backward.donated[:] = sorted({*backward.donated} - {*positions})


def _lay_out_images(
    entry: AutogradEntry, forward: AtenGraph, backward: AtenGraph | None, linking: Linking
) -> None:
    meta = entry.runtime_metadata
    if linking.image_inputs:  # The other outputs would follow the new layout.
        values = (getattr(it, "meta", {}).get("val") for it in forward.outputs[: meta.num_outputs])
        forward.fixed_strides.update(
            {n: it.stride() for n, it in enumerate(values) if isinstance(it, torch.Tensor)}
        )
    for position in linking.image_inputs:
        forward.restride_input(position, make_channels_last_strides_for(forward.inputs[position].shape))
    tangents_before = list(itertools.accumulate(map(piece_facts.takes_tangent, meta.output_info), initial=0))
    for position in linking.image_outputs:
        strides = make_channels_last_strides_for(forward.outputs[position].meta["val"].shape)
        forward.fixed_strides[position] = strides
        if backward is not None and piece_facts.takes_tangent(meta.output_info[position]):
            backward.restride_input(entry.num_fw_outs_saved_for_bw + tangents_before[position], strides)
            tangent = meta.subclass_tangent_meta[tangents_before[position]]
            tangent.memory_format = MemoryFormatMeta(memory_format=torch.channels_last)


def _lay_out_gradients(forward: AtenGraph, backward: AtenGraph, linking: Linking) -> None:
    """Each gets the strides that AOTAutograd expects of a tangent, so that the linker need not copy it."""
    for position in linking.crossing_inputs:
        if backward.outputs[position] is not None:
            value = forward.inputs[position]
            expected = MemoryFormatMeta.from_tensor(value).memory_format or torch.preserve_format
            backward.fixed_strides[position] = torch.empty_like(value, memory_format=expected).stride()
