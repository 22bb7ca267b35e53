"""What a graph shows and torch's keys do not read from it. ``keys.py`` adds this to them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import config
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from raycompile.compilation.compilation import Compilation
from raycompile.graph.caching import registered, scan
from raycompile.graph.caching.fingerprint import NoKeyError, is_users_code
from raycompile.torch_api.traits import accelerators, all_nodes, mesh_in, plain_tensors, reads_a_mesh

# With one of these options changed, a pass may write this process's rank into a graph that has collectives.
_RANK_OPTIONS = (
    "bucket_",
    "_collective.",
    "_micro_pipeline_tp",
    "_fuse_ddp_communication",
    "aten_distributed_optimizations.",
)


def _leaves(*values: object) -> list[Any]:
    leaves: list[Any] = []
    torch.fx.node.map_aggregate(values, leaves.append)
    return leaves


def is_collective(target: object) -> bool:
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(target).partition(".")[0] in registered.COLLECTIVES
    return False


def _groups() -> dict[str, object]:
    """By name: the backend and the ranks of each process group that this rank is in."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return {}
    world = torch.distributed.distributed_c10d._world
    return {
        name: (world.pg_map[group][0], list(world.pg_group_ranks[group]))
        for group, name in world.pg_names.items()
    }


def output_notes(graph: GraphModule) -> str:
    """What a graph's last node says of the layout of its outputs. torch's keys leave that out."""
    notes = getattr(graph, "gm", graph).graph.output_node().meta
    return str([it for it in notes.items() if it[0].startswith(("raycompile", "user_visible"))])


def _gpus_beyond_inputs(graph: GraphModule, inputs: Sequence[object]) -> list[str]:
    """The GPUs that a graph uses but has no input on, as with ``x.cuda()``. torch's key lacks them."""
    known = {it.device for it in inputs if isinstance(it, torch.Tensor)}
    return sorted(map(str, accelerators(graph) - known))


# Inductor's entries.


def facts_of_traced(
    compilation: Compilation, graph: GraphModule, inputs: Sequence[object]
) -> Iterator[object]:
    """A graph's code names its operators and process groups, and says nothing of what they are."""
    yield from _gpus_beyond_inputs(graph, inputs)
    groups, has_collectives = _groups(), False
    for node in all_nodes(graph):
        arguments = _leaves(node.args, node.kwargs)
        # An operator that mutates is an argument of the one that makes it functional.
        for operator in (it for it in (node.target, *arguments) if isinstance(it, torch._ops.OpOverload)):
            if registered.is_users_operator(operator):
                results = [_form(value) for value in _leaves(node.meta.get("val"))]
                yield str(operator._schema), sorted(map(str, operator.tags)), results
                yield registered.covered_fingerprints(registered.for_operator(operator))
                rule = getattr(registered.layout_rule(operator), "__name__", None)
                yield rule, operator in torch.fx.node._side_effectful_functions
                yield registered.takes_symmetric_memory(operator)
            if is_collective(operator):
                has_collectives = True
                yield [groups.get(name) for name in arguments if isinstance(name, str)]
        if reads_a_mesh(node):
            yield _mesh(mesh_in(node.meta["val"]))
        if "constant_args_idx" in node.kwargs:  # One of the user's Triton kernels.
            kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
            yield [getattr(kernel, it, None) for it in ("restore_value", "reset_to_zero")]
    if has_collectives and groups and passes_may_read_the_rank(compilation):
        yield torch.distributed.get_rank()


def _form(value: Any) -> object:
    """What an operator's fake kernel said of a result."""
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return str((value.shape, value.stride(), value.storage_offset(), value.dtype, value.device))
    return (
        str(value) if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)) else type(value).__name__
    )


def passes_may_read_the_rank(compilation: Compilation) -> bool:
    options = {
        name: entry.default for name, entry in config._config.items() if name.startswith(_RANK_OPTIONS)
    }
    is_changed = any(getattr(config, name) != default for name, default in options.items())
    return is_changed or bool(scan.additions(compilation))


# AOTAutograd's entries.


def facts_of_dynamos(graph: GraphModule, inputs: Any) -> Iterator[object]:
    """Tracing a DTensor writes this rank's place in the mesh into the traced graphs."""
    graph = getattr(graph, "gm", graph)  # Compiled autograd wraps its graphs.
    yield from _gpus_beyond_inputs(graph, inputs)
    yield from _places_in_storage(graph, inputs)
    examples = (
        *inputs,
        *(node.meta.get("example_value") for node in all_nodes(graph) if node.op == "get_attr"),
    )
    yield from ((position, _mesh(it)) for position, it in enumerate(map(mesh_in, examples)) if it is not None)
    used = {id(it): it for it in (*_leaves(*inputs), *_used_by(graph))}
    values = [getattr(it, "real_obj", it) if _is_opaque(it) else it for it in used.values()]
    if any(map(is_distributed, values)) and (groups := _groups()):
        meshes = (getattr(it, "device_mesh", it) for it in values if is_distributed(it))
        distinct = {id(it): it for it in meshes if isinstance(it, torch.distributed.DeviceMesh)}
        yield torch.distributed.get_rank(), groups, list(map(_mesh, distinct.values()))
    for value in values:
        if is_users_code(value) or is_users_code(type(value)) or registered.is_users_operator(value):
            raise NoKeyError("graph_traces_user_code", f"tracing runs the code of {_name_of(value)}")
        if name := registered.patched_callee(value):
            raise NoKeyError("graph_traces_user_code", f"torch's {name} has been replaced")
        if isinstance(value, torch.ScriptObject):
            raise NoKeyError("graph_traces_user_code", "tracing runs the fake class of a script object")
    if replaced := registered.replaced_kernels():
        raise NoKeyError("graph_traces_user_code", f"the kernel {replaced[0]} has been replaced")


def _places_in_storage(graph: GraphModule, inputs: Sequence[object]) -> Iterator[object]:
    """Which inputs share memory, and where they lie in it. A graph that mutates them is traced for that."""
    sharers = defaultdict(list)
    for position, tensor in enumerate(part for it in inputs for part in plain_tensors(it)):
        if tensor.layout == torch.strided:
            base = None if tensor._base is None else (tensor._base.shape, tensor._base.stride())
            sharers[tensor.untyped_storage()._cdata].append((position, tensor.storage_offset(), base))
    reads_storage = any("as_strided" in str(node.target) for node in all_nodes(graph))
    yield from (str(places) for places in sharers.values() if len(places) > 1 or reads_storage)


def _used_by(graph: GraphModule) -> Iterator[object]:
    """Each function, operator, module, constant and tensor that tracing the graph will meet."""
    yield from graph.modules()
    for node in all_nodes(graph):
        yield getattr(torch.Tensor, node.target, None) if node.op == "call_method" else node.target
        for value in _leaves(node.args, node.kwargs, node.meta.get("example_value")):
            yield value
            if hasattr(type(value), "__tensor_flatten__"):
                yield from (getattr(value, name) for name in value.__tensor_flatten__()[0])


def _is_opaque(value: object) -> bool:
    return isinstance(value, torch._library.fake_class_registry.FakeScriptObject)


def is_distributed(value: object) -> bool:
    module = getattr(value if callable(value) else type(value), "__module__", None) or ""
    return is_collective(value) or module.startswith(("torch.distributed", "torch._C._distributed"))


def _name_of(value: object) -> object:
    return value if callable(value) and not isinstance(value, torch.nn.Module) else type(value)


def _mesh(mesh: Any) -> object:
    with _disable_current_modes():
        return mesh.mesh.tolist(), mesh.get_coordinate(), mesh.mesh_dim_names, mesh._dim_group_names
