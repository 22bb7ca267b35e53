"""The one policy for where a graph's work is done: on graph actors, or in this process.

``fallback`` has no part in it. That setting only decides whether a failure is an error.
"""

import operator
from collections.abc import Sequence
from typing import Literal

import torch
from torch._functorch._aot_autograd.schemas import ViewAndMutationMeta
from torch._guards import TracingContext
from torch._inductor import config
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from raycompile.compilation.compilation import Compilation
from raycompile.graph.caching import graph_facts, scan
from raycompile.graph.request import Request, trains
from raycompile.system import machine, program
from raycompile.torch_api.traits import (
    accelerators,
    all_nodes,
    awaits_a_collective,
    is_from_dynamo,
    reads_a_mesh,
    runs_collectives,
    times_candidates,
    uses_gpu,
)
from raycompile.tuning import fusions

StageName = Literal["trace", "forward", "backward"]

ALL_STAGES: tuple[StageName, ...] = ("trace", "forward", "backward")

# A round trip takes a few tenths of a second. It must win that back, by sharing or by a second core.
LEAST_S_IF_ASKED_FOR = 0.5
LEAST_S_IF_SHARED = 2.0
LEAST_S_ALONE = 5.0

# Another rank may be about to do the same job, so it pays to wait for an actor.
_SHARE_SAVED_BY_RANKS = 0.3
_LONGEST_WAIT_S = 10.0

# Actors that are at work are left this many queued jobs each, since this process must start their kernels.
_QUEUED_FOR_EACH_ACTOR = 3

# Inductor times kernels for these in ways that an actor cannot ask for.
_TIMING_OPTIONS = (
    *("benchmark_combo_kernel", "triton.autotune_at_compile_time", "multi_kernel_hints"),
    *("pipeline_max_autotune_gemm", "profile_bandwidth_with_do_bench_using_profiling"),
)
# These read weights, build a wrapper, or write files as the compile goes.
_LOCAL_OPTIONS = ("freezing", "cpp_wrapper", "fx_wrapper", "trace.enabled")

_TRACED_HERE = ("flex_attention", "triton_kernel_wrapper")
_MAKE_REAL_TENSORS = (torch.tensor, torch.as_tensor, "new_tensor")

# From torch 2.14 on, AOTAutograd unwraps a pending collective's result before it traces, and notes where.
_UNWRAPS_COLLECTIVES = any(it.startswith("act_input") for it in ViewAndMutationMeta.__dataclass_fields__)


class CompileHereError(Exception):
    """No actor is to do this work."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


def stages_to_send(compilation: Compilation, requests: Sequence[Request]) -> tuple[StageName, ...]:
    """Those that are worth it. The others are done here, and that is not counted."""
    settings = compilation.settings
    if compilation.is_serial or settings.on_miss == "raise":
        return ()
    if settings.background or sum(it.estimated_s for it in requests) >= _least_s(compilation, len(requests)):
        return ALL_STAGES
    if not (settings.backward_ahead and any(trains(it.inputs) for it in requests)):
        return ()
    # However small a graph is, its backward graph can be compiled while this process is at its forward.
    if has_actors(compilation):
        return ALL_STAGES if len(requests) > 1 or times_candidates() else ("backward",)
    return ("backward",) if _expects_actors(compilation, requests) else ()


def _least_s(compilation: Compilation, pieces: int) -> float:
    """The least time that stock must be expected to take, for all stages to be sent."""
    if compilation.settings.worker_wait_s:
        return 0.0 if pieces > 1 else LEAST_S_IF_ASKED_FOR
    return LEAST_S_IF_SHARED if pieces > 1 or machine.has_other_ranks() else LEAST_S_ALONE


def _expects_actors(compilation: Compilation, requests: Sequence[Request]) -> bool:
    """Whether the head start has asked for graph actors, which this process cannot see until it has joined.

    A head start that has asked for nothing ends as the first compile begins. It asks only if there is a GPU.
    """
    if compilation.settings.worker_wait_s or times_candidates() or not compilation.store.waits_for_start:
        return False
    return any(uses_gpu(it.inputs) for it in requests) and program.head_start().knock()


def has_actors(compilation: Compilation) -> bool:
    """Whether graph actors are ready, on cores that nothing else needs."""
    if compilation.settings.worker_wait_s or (status := compilation.builds.client.status) is None:
        return False
    return status.has_spare_cores and any(it.kind == "graph" and n for it, n in status.workers.items())


def seconds_to_wait_for_an_actor(estimated_s: float) -> float:
    """How long this process, with nothing else to do, leaves a job in the queue before it takes it back."""
    return min(_LONGEST_WAIT_S, _SHARE_SAVED_BY_RANKS * estimated_s) if machine.has_other_ranks() else 0.0


def takes_a_job_back(running: int, queued: int) -> bool:
    """Whether this process would be done with one of its queued jobs sooner than an actor."""
    return queued > _QUEUED_FOR_EACH_ACTOR * running


def check_process(compilation: Compilation) -> None:
    """Raises CompileHereError if no job can be sent with the options that are in force."""
    functorch = torch._functorch.config
    if _times_in_other_ways():
        raise CompileHereError("graph_needs_timings")
    if (
        any(operator.attrgetter(*_LOCAL_OPTIONS)(config))
        or getattr(config, "cudagraph_policy", None)
        or runs_collectives()
        or torch.version.hip
        or torch.is_anomaly_enabled()
        or functorch.bundled_autograd_cache
        or torch._dynamo.config.caching_precompile
        or functorch.activation_memory_budget_runtime_estimator == "profile"
    ):
        raise CompileHereError("graph_option_is_local")
    if config.force_disable_caches or not (config.fx_graph_cache and functorch.enable_autograd_cache):
        raise CompileHereError("graph_caches_are_off")
    settings = compilation.settings
    if not (settings.worker_wait_s or settings.background or _has_spare_cores(compilation)):
        raise CompileHereError("no_spare_core")


def _times_in_other_ways() -> bool:
    if any(operator.attrgetter(*_TIMING_OPTIONS)(config)):
        return True
    backends = {it.strip() for it in config.max_autotune_gemm_backends.upper().split(",")}
    # Without timings of fusions, the scheduler asks how many registers each would spill.
    is_unusual = not backends <= {"ATEN", "TRITON", "CPP"} or not fusions.times_fusions()
    return bool(config.max_autotune or config.max_autotune_gemm) and is_unusual


def _has_spare_cores(compilation: Compilation) -> bool:
    if (status := compilation.builds.client.status) is not None:
        return status.has_spare_cores
    return machine.has_spare_cores()


def check_request(compilation: Compilation, request: Request) -> None:
    """Raises CompileHereError if no actor can have any part in it."""
    check_process(compilation)
    if additions := scan.additions(compilation):
        raise CompileHereError("graph_has_added_code", f"the compiler has been given {additions[0].place}")
    if trains(request.inputs) and not compilation.settings.backward_ahead:
        raise CompileHereError("backward_ahead_is_off")
    if times_candidates() and not accelerators(request.graph):
        raise CompileHereError("graph_needs_timings", "candidates for the CPU are timed on the asker's cores")
    if any(
        it.type != "cuda" or it.index != torch.cuda.current_device() for it in accelerators(request.graph)
    ):
        raise CompileHereError("graph_cannot_be_sent", "it runs on a device other than the current GPU")


def check_form(request: Request) -> None:
    """Raises CompileHereError for a graph that only ``compile_fx`` itself can take from end to end."""
    graph, context = request.graph, TracingContext.try_get()
    is_dynamos = context is not None and (is_from_dynamo(graph) or context.fakify_first_call)
    if not is_dynamos or "cudagraph_annotation" in graph.meta:
        raise CompileHereError("graph_cannot_be_sent", "it is not a plain graph of Dynamo's")
    if _UNWRAPS_COLLECTIVES and any(map(awaits_a_collective, request.inputs)):
        raise CompileHereError("graph_cannot_be_sent", "an input is the result of an eager collective")
    placeholders = graph.graph.find_nodes(op="placeholder")
    has_own_parts = [*graph.parameters(), *graph.buffers()] or hasattr(graph, "saved_tensors_hooks_pack_0")
    if len(placeholders) != len(request.inputs) or has_own_parts:
        raise CompileHereError("graph_cannot_be_sent", "it has weights or hooks of its own")


def is_traced_here(request: Request) -> bool:
    """Tracing may run the user's code or read its tables. The graph's key shows more such cases."""
    return any(map(is_traceable_wrapper_subclass, request.inputs)) or any(
        graph_facts.is_distributed(node.target)
        or str(node.target).startswith(_TRACED_HERE)
        or (node.target in _MAKE_REAL_TENSORS and getattr(node.meta.get("example_value"), "is_cuda", False))
        or isinstance(node.meta.get("example_value"), torch.SymFloat)  # Dynamo may start over for it.
        for node in all_nodes(request.graph)
    )


def check_for_generating(compilation: Compilation, graph: GraphModule) -> None:
    """Raises CompileHereError. What only describing or pickling the ATen graph shows is not checked here."""
    if any(map(reads_a_mesh, all_nodes(graph))):
        raise CompileHereError("graph_cannot_be_sent", "it reads a device mesh")
    collectives = [node.target for node in all_nodes(graph) if graph_facts.is_collective(node.target)]
    uses_symmetric_memory = any(it.namespace == "symm_mem" for it in collectives)
    if uses_symmetric_memory or (collectives and graph_facts.passes_may_read_the_rank(compilation)):
        raise CompileHereError("graph_cannot_be_sent", "the code for its collectives may depend on the rank")
