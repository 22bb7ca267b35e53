"""Questions about the compile at hand that several features ask."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch._functorch import config as functorch_config
from torch._inductor import config
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

_WIDE_TUNING = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning")


def all_nodes(graph: GraphModule) -> Iterator[Node]:
    """With those of its subgraphs, such as checkpointed blocks."""
    return (node for it in graph.modules() if isinstance(it, GraphModule) for node in it.graph.nodes)


def all_steps(graph: GraphModule) -> Iterator[Node]:
    """Those of ``all_nodes`` that call something."""
    return (node for node in all_nodes(graph) if node.op.startswith("call_"))


def plain_tensors(value: object) -> Iterator[torch.Tensor]:
    """The tensor itself, or those that a subclass such as DTensor wraps."""
    if is_traceable_wrapper_subclass(subclass := cast(Any, value)):
        for name in subclass.__tensor_flatten__()[0]:
            yield from plain_tensors(getattr(subclass, name))
    elif isinstance(value, torch.Tensor):
        yield value


def awaits_a_collective(value: Any) -> bool:
    """Whether it is, or wraps, the result of an eager collective that may still be running."""
    parts = value.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(value) else ()
    is_pending = type(value).__name__ == "AsyncCollectiveTensor"
    return is_pending or any(awaits_a_collective(getattr(value, name)) for name in parts)


def example_sizes(sizes: Iterable[int | torch.SymInt]) -> list[int]:
    """The values in the call that was traced. It adds no guard, and raises if one depends on data."""
    return [int(size.node.hint if isinstance(size, torch.SymInt) else size) for size in sizes]


def is_from_dynamo(graph: object) -> bool:
    return "dynamo_compile_id" in getattr(graph, "meta", ())


def uses_gpu(inputs: Iterable[object]) -> bool:
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in inputs)


def accelerators(graph: GraphModule) -> set[torch.device]:
    """Those of Dynamo's graph or a traced one. It may make tensors on a GPU without having an input there."""
    return {it.device for it in _example_tensors(graph.graph.nodes) if not (it.is_cpu or it.is_meta)}


def is_all_on_gpus(graph: GraphModule) -> bool:
    """Whether it is known to have tensors there and nowhere else."""
    return {it.device.type for it in _example_tensors(all_nodes(graph))} == {"cuda"}


def _example_tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in nodes])
    return [it for it in values if isinstance(it, torch.Tensor)]


def tunes_widely() -> bool:
    """Whether Inductor's options have it time enough candidates for a tuning actor's CUDA context to pay."""
    return any(getattr(config, name) for name in _WIDE_TUNING)


def times_candidates() -> bool:
    """Whether Inductor's options have it time kernels as it compiles a graph."""
    return tunes_widely() or bool(config.benchmark_fusion)


def runs_collectives() -> bool:
    """Whether the compile itself runs any. A rank that skipped it would leave the others waiting."""
    return bool(
        config.reorder_for_compute_comm_overlap
        or config.distributed_max_autotune_gemm
        or config.aten_distributed_optimizations.enable_overlap_scheduling
        or getattr(config.aten_distributed_optimizations, "spmd_check", False)
        or functorch_config._sync_decision_cross_ranks
        or getattr(functorch_config, "_sync_cache_decision_cross_ranks", False)
    )


def mesh_in(value: Any) -> Any:
    """From torch 2.14 on, a DTensor's mesh is an input of its graphs, in a wrapper. None for other values."""
    is_wrapper = isinstance(value, torch._library.fake_class_registry.FakeScriptObject)
    return value.real_obj if is_wrapper and isinstance(value.real_obj, torch.distributed.DeviceMesh) else None


def reads_a_mesh(node: Node) -> bool:
    """Most ATen graphs only hand their meshes on, so that their code is the same for any."""
    is_mesh = mesh_in(node.meta.get("val")) is not None
    return is_mesh and (node.op != "placeholder" or any(it.op != "output" for it in node.users))
