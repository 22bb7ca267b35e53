"""Joins compiled pieces into one function that takes and returns what Dynamo's graph does.

The pieces' metadata is merged into that of one graph, and AOTAutograd's own runtime goes around their code.
So the graph's inputs and outputs get stock's treatment, once.
"""

import copy
import dataclasses
import functools
import linecache
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta
from torch.fx import Graph, GraphModule, Proxy

from raycompile.cut.plan import Plan
from raycompile.graph.compiled import CompiledPiece
from raycompile.link import nodes, subclasses
from raycompile.link.checks import VIEWS_OF_INPUTS
from raycompile.link.nodes import VIEWS_OF_BASES, AutogradNode, Base
from raycompile.link.straight_code import StraightCode
from raycompile.link.wiring import Value, Wiring
from raycompile.torch_api.types import AutogradEntry, Boxed, Compiled


def link(plan: Plan, wiring: Wiring, pieces: Sequence[CompiledPiece]) -> Compiled:
    """``pieces`` has one for each of the plan's segments."""
    linked = nodes.group(wiring, plan.policy.ddp_bucket_bytes)
    functions = [_link_node(plan, node, pieces, is_last=node is linked[-1]) for node in linked]
    if (linked[0].inputs, linked[0].outputs) == (wiring.inputs, wiring.results) and len(linked) == 1:
        return functions[0]
    graph = Graph()
    values = {value: graph.placeholder(f"input_{n}") for n, value in enumerate(wiring.inputs)}
    for node, function in zip(linked, functions, strict=True):
        outputs = Proxy(graph.call_function(function, tuple(values[it] for it in node.inputs)))
        values |= {value: outputs[n].node for n, value in enumerate(node.outputs)}
    graph.output(tuple(values[it] if isinstance(it, Value) else it for it in wiring.results))
    return GraphModule({}, graph).forward  # type: ignore[no-any-return]


def _link_node(plan: Plan, node: AutogradNode, pieces: Sequence[CompiledPiece], is_last: bool) -> Compiled:
    code = StraightCode(node, [it.forward for it in pieces], plan.policy.uses_cuda_graphs)
    names = dict(code.constants)
    for call in node.calls:
        piece = pieces[call.number]
        names[f"forward_{call.number}"] = subclasses.around_forward(piece)
        if call.trains:
            name = f"backward_{call.number}"
            names[name] = functools.partial(_first_backward, names, name, piece)
    _define(code.forward + code.backward, names)
    leader = next((it for it in node.calls if it.trains), node.calls[0])
    entry = _merged_entry(node, code, leader.entry)
    if is_last and (grad_mode := plan.segments[-1].exit.is_grad_enabled) != torch.is_grad_enabled():
        entry.runtime_metadata.grad_enabled_mutation = grad_mode
    await_backward = (lambda: names["backward"]) if node.trains else None
    return CompiledPiece(
        entry, pieces[leader.number].aot_config, names["forward"], await_backward
    ).as_function()


def _first_backward(
    names: dict[str, Any], name: str, piece: CompiledPiece, arguments: list[Any]
) -> Sequence[Any]:
    """Each piece's code is awaited only when it is next, while the others' is still being made."""
    assert piece.await_backward is not None
    names[name] = backward = subclasses.around_backward(piece.entry, piece.await_backward())
    return backward(arguments)


def _define(source: str, names: dict[str, Any]) -> None:
    """Tracebacks show its lines."""
    file = f"<raycompile linked {hash(source) & 0xFFFFFFFF:08x}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)


def _merged_entry(node: AutogradNode, code: StraightCode, like: AutogradEntry) -> AutogradEntry:
    """To the runtime a tensor subclass is a plain tensor here, since each piece takes it apart by itself."""
    saved, entry = code.saved, copy.copy(like)
    input_info = [_input_info(node, value) for value in node.inputs]
    tangents = [
        (it.maker.metadata, it.tangent_number) for it in node.outputs if it.maker and it.takes_tangent
    ]
    tangents += [(it.call.metadata, it.number - it.call.metadata.num_intermediate_bases) for it in node.bases]
    gpu, saved_inputs = code.generator_device, code.saved_graph_inputs
    fields = {
        "input_info": input_info,
        "output_info": [_output_info(node, value) for value in node.outputs],
        "num_intermediate_bases": len(node.bases),
        "subclass_inp_meta": list(map(PlainTensorMeta, range(len(node.inputs)))),
        "subclass_fw_graph_out_meta": list(map(PlainTensorMeta, range(len(node.outputs) + len(node.bases)))),
        "subclass_tangent_meta": [meta.subclass_tangent_meta[number] for meta, number in tangents],
        "traced_tangents_descs": [meta.traced_tangents_descs[number] for meta, number in tangents],
        "traced_tangent_metas": [meta.traced_tangent_metas[number] for meta, number in tangents],
        "tangent_source_stack_traces": None,
        "num_symints_saved_for_bw": len(saved.sizes),
        "num_tensors_saved_with_no_vc_check": len(saved.unchecked),
        "num_opaque_objects_saved_for_bw": len(saved.objects),
        "saved_tensor_is_graph_input": [it in saved_inputs for it in (*saved.checked, *saved.unchecked)],
        "static_input_indices": [],
        "bw_donated_idxs": [],  # The linked code copies them itself, if the graph is retained.
        "num_graphsafe_rng_states": len(code.generators),
        "graphsafe_rng_state_index": gpu and gpu.index,
        "graphsafe_rng_device": gpu,
        "mutated_inp_stream_indices": None,
    }
    known = {it.name for it in dataclasses.fields(like.runtime_metadata)}  # They differ between versions.
    entry.runtime_metadata = dataclasses.replace(
        like.runtime_metadata, **{it: fields[it] for it in fields.keys() & known}
    )
    entry.maybe_subclass_meta, entry.dispatch_wrappers = None, []
    entry.aot_joint_graph_str = entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
    entry.indices_of_inps_to_detach = [
        position
        for position, (value, info) in enumerate(zip(node.inputs, input_info, strict=True))
        if node.trains and info.requires_grad and not info.is_leaf and value not in code.gets_gradient
    ]
    if node.trains:
        entry.num_fw_outs_saved_for_bw = len(saved.for_backward)
        entry.compiled_bw = dataclasses.replace(like.compiled_bw, num_symints_saved_for_bw_=len(saved.sizes))
        count = len(saved.for_backward) + len(tangents) + len(code.generators)
        entries = {call.number: call.entry for call in node.calls if call.trains}
        as_graph = functools.partial(_backward_as_graph, code.backward, code.constants, count, entries)
        entry.serialized_bw_module = SimpleNamespace(deserialize=as_graph)
    return entry


def _input_info(node: AutogradNode, value: Value) -> Any:
    """That of a piece which writes to it, if any does, and then of one whose write autograd is to see."""
    infos = [call.metadata.input_info[position] for call, position in value.readers if call in node.calls]
    return max(infos, key=lambda it: (it.mutates_data, not it.mutations_hidden_from_autograd))


def _output_info(node: AutogradNode, value: Value) -> Any:
    assert value.maker is not None
    info, base = value.info, value.info.base_idx
    if info.output_type in VIEWS_OF_INPUTS:
        base = node.inputs.index(value.maker.inputs[base])
    elif info.output_type in VIEWS_OF_BASES:
        base = node.bases.index(Base(value.maker, base))
    elif info.output_type is OutputType.alias_of_intermediate_base_is_user_output:
        base = node.outputs.index(value.maker.outputs[base])
    return dataclasses.replace(info, base_idx=base)


def _backward_as_graph(
    source: str, constants: dict[str, Any], count: int, entries: dict[int, AutogradEntry]
) -> GraphModule:
    """For compiled autograd: the linked code, traced with each piece's ATen graph in its place."""
    graph, root = Graph(), torch.nn.Module()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)

    def inline(number: int, arguments: list[Proxy]) -> Sequence[Proxy | None]:
        module = entries[number].serialized_bw_module.deserialize()
        copies = dict(
            zip(module.graph.find_nodes(op="placeholder"), (it.node for it in arguments), strict=True)
        )
        outputs = graph.graph_copy(module.graph, copies)
        for attribute in module.graph.find_nodes(op="get_attr"):
            copies[attribute].target = f"{attribute.target}_of_{number}"
            setattr(root, copies[attribute].target, getattr(module, attribute.target))
        return [it and Proxy(it, tracer) for it in outputs]

    def in_graph(function: Callable[..., Any]) -> Callable[..., Proxy]:
        return lambda *args, **kwargs: tracer.create_proxy("call_function", function, args, kwargs)

    names: dict[str, Any] = constants | {
        "keeps_graph": lambda: False,
        "contiguous": in_graph(torch.ops.aten.contiguous.default),
    }
    names["restrided"] = lambda tensor, _layout: tensor
    for number, entry in entries.items():
        inlined: Boxed = functools.partial(inline, number)
        names[f"backward_{number}"] = subclasses.around_traced_backward(entry, inlined, in_graph)
    _define(source, names)
    gradients = names["backward"]([Proxy(graph.placeholder(f"input_{n}"), tracer) for n in range(count)])
    graph.output(tuple(None if it is None else it.node for it in gradients))
    return GraphModule(root, graph)
