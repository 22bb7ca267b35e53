"""Which backward graphs a helper can compile as the driver would, and when that is worth a process."""

import operator
import os
from typing import Any

import torch
from torch._inductor import config, lowering
from torch._inductor.utils import any_is_symbolic

from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.traits import runs_collectives, tunes_widely
from raycompile.system import machine

FEWEST_NODES = 200  # A smaller graph is through before a helper has imported torch.
FEWEST_CORES = 4  # For each rank. On fewer, the helper would hold up the builds.
_LEAST_BYTES = 2**30  # A container that runs out of memory may be killed as a whole.

_STANDARD = ("aten", "prims")

# These time kernels, call the user's code, or write files as codegen goes.
_NOT_AHEAD = (
    "force_disable_caches",
    "cpp_wrapper",
    "fx_wrapper",
    "benchmark_fusion",
    "post_grad_custom_pre_pass",
    "post_grad_custom_post_pass",
    "trace.enabled",
    "triton.autotune_at_compile_time",
)


def has_room() -> bool:
    return machine.cores_per_rank() >= FEWEST_CORES and machine.spare_bytes_per_rank() >= _LEAST_BYTES


def is_worth_a_helper(compilation: Compilation, inputs: list[object]) -> bool:
    """With symbolic shapes, the backward graph's guards must reach this process."""
    logs = torch._logging._internal.log_state
    is_watched = logs.artifact_names or logs.log_qname_to_level or os.environ.get("TORCH_TRACE")
    return (
        compilation.settings.backward_ahead
        and not (compilation.is_serial or tunes_widely() or is_watched or torch.version.hip)
        and config.fx_graph_cache
        and not (torch._functorch.config.bundled_autograd_cache or runs_collectives())
        and (config.reorder_for_peak_memory or not compilation.settings.record)
        and config.triton.descriptive_names != "torch"
        and not any(operator.attrgetter(*_NOT_AHEAD)(config))
        and not any_is_symbolic(*inputs)
        and has_room()
    )


def is_standard(target: Any) -> bool:
    """A convolution's strides depend on cuDNN or oneDNN, which torch's C++ asks behind Inductor's back.

    An operator that has no lowering gets one that depends on the first graph to use it.
    """
    if getattr(target, "namespace", None) in _STANDARD:
        return target in lowering.lowerings and "convolution" not in target.name()
    return target is operator.getitem
