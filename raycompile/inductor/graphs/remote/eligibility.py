"""Which graphs an actor can compile as this process would, and when that saves time."""

import operator
import os
from collections.abc import Sequence

import torch
from torch._guards import TracingContext
from torch._inductor import config
from torch.fx import GraphModule

from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.traits import accelerators, all_nodes, all_steps, runs_collectives, tunes_widely
from raycompile.inductor.graphs import graph_keys, registered
from raycompile.jobs.protocol import SPARE_FROM_CORES
from raycompile.system import machine

# Rough times for stock's compile, from the sizes of Llama's, GPT-2's and ResNet's graphs.
_SECONDS_A_NODE = 0.015
_TRAINING_FACTOR = 3
_HEAVY_NODES = 15
_HEAVY = ("conv", "batch_norm", "attention")

# A round trip takes a few tenths of a second. It must win that back, by sharing or by a second core.
LEAST_S_IF_ASKED_FOR = 0.5
LEAST_S_IF_SHARED = 2.0
LEAST_S_ALONE = 5.0

# These time kernels, read weights, build a wrapper, or write files as the compile goes.
_TIMING_OPTIONS = ("benchmark_fusion", "benchmark_combo_kernel", "triton.autotune_at_compile_time")
_LOCAL_OPTIONS = ("freezing", "cpp_wrapper", "fx_wrapper", "trace.enabled")

NEEDS_NO_CODE = "graph_needs_no_code"
"""A reason that is not counted. Inductor skips a graph that computes nothing, and saves no entry."""


class CompileHereError(Exception):
    """No actor is to compile this graph."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(detail or reason)
        self.reason = reason


def trains(inputs: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(it, torch.Tensor) and it.requires_grad for it in inputs)


def estimated_seconds(graph: GraphModule, inputs: Sequence[object]) -> float:
    names = [getattr(step.target, "__name__", "") for step in all_steps(graph)]
    weight = len(names) + _HEAVY_NODES * sum(any(word in name for word in _HEAVY) for name in names)
    return weight * _SECONDS_A_NODE * (_TRAINING_FACTOR if trains(inputs) else 1)


def has_other_ranks() -> bool:
    return machine.ranks_here() > 1 or machine.has_several_nodes()


def check_process(compilation: Compilation) -> None:
    """Raises CompileHereError if no graph can be sent with the options that are in force."""
    logs, functorch = torch._logging._internal.log_state, torch._functorch.config
    if tunes_widely() or any(operator.attrgetter(*_TIMING_OPTIONS)(config)):
        raise CompileHereError("graph_needs_timings")
    if (
        any(operator.attrgetter(*_LOCAL_OPTIONS)(config))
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
    if logs.artifact_names or logs.log_qname_to_level or os.environ.get("TORCH_TRACE"):
        raise CompileHereError("graph_is_logged")
    if not (
        compilation.settings.patience_s or compilation.settings.background or _has_spare_cores(compilation)
    ):
        raise CompileHereError("no_spare_core")


def _has_spare_cores(compilation: Compilation) -> bool:
    if (status := compilation.builds.client.status) is not None:
        return status.has_spare_cores
    return machine.cores_per_rank() * machine.ranks_here() >= SPARE_FROM_CORES


def check_graph(compilation: Compilation, graph: GraphModule, fake_inputs: Sequence[object]) -> None:
    """Raises CompileHereError. What only pickling the graph or making its key shows is not checked here."""
    if additions := graph_keys.additions(compilation):
        raise CompileHereError("graph_has_added_code", f"the compiler has been given {additions[0].place}")
    if trains(fake_inputs) and not compilation.settings.backward_ahead:
        raise CompileHereError("backward_ahead_is_off")
    placeholders = graph.graph.find_nodes(op="placeholder")
    if len(placeholders) != len(fake_inputs) or hasattr(graph, "saved_tensors_hooks_pack_0"):
        raise CompileHereError("graph_cannot_be_sent", "it has weights or hooks of its own")
    if TracingContext.get().fakify_first_call:
        raise CompileHereError("graph_cannot_be_sent", "Dynamo has split it for DDP")
    if any(it.type != "cuda" or it.index != torch.cuda.current_device() for it in accelerators(graph)):
        raise CompileHereError("graph_cannot_be_sent", "it runs on a device other than the current GPU")
    for node in all_nodes(graph):
        name = str(node.target)
        if name.partition(".")[0] in registered.COLLECTIVES or name.startswith("triton_kernel_wrapper"):
            raise CompileHereError("graph_cannot_be_sent", f"only this process can trace {name}")
        if isinstance(node.meta.get("example_value"), torch.SymFloat):
            raise CompileHereError("graph_cannot_be_sent", "Dynamo may start over for a symbolic float")
