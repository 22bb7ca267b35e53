"""The one place where hooks are installed. Those of a feature go in together or not at all.

So a function that a new torch has renamed or changed costs one feature, and the features that need it.
"""

import functools
import importlib
import sys
import threading
from dataclasses import dataclass, field

import torch
from torch.utils._triton import has_triton_package

from raycompile.torch_api.hook import Hook, UnsupportedError

CORE = "core"
GRAPH_STAGES = "graph_stages"
DYNAMIC_SIZES = "dynamic_sizes"


@dataclass(frozen=True)
class Feature:
    name: str
    """Users see it in ``fallback_reasons`` and in ``raycompile doctor``."""

    modules: tuple[str, ...]
    """Below ``raycompile``. Most have a list ``HOOKS``. They are imported late, so a failure is contained."""

    without_it: str
    """What happens instead, for the user to read."""

    needs: tuple[str, ...] = (CORE,)
    """Features earlier in the list."""

    is_for_triton: bool = False

    builds_kernels: bool = False
    """Without it ordinary kernels are built here, which is an error when ``fallback`` is off."""

    def hooks(self) -> list[Hook]:
        modules = (importlib.import_module(_full_name(name)) for name in self.modules)
        return [hook for module in modules for hook in getattr(module, "HOOKS", ())]


FEATURES = (
    Feature(
        CORE,
        ("frontend.lifecycle", "kernels.pool_hooks"),
        "compiling as stock Inductor does",
        needs=(),
        builds_kernels=True,
    ),
    Feature(
        "cpp_kernels",
        ("kernels.cpp_hooks", "kernels.cpp_repair"),
        "building C++ kernels on this machine",
        builds_kernels=True,
    ),
    Feature(
        "triton_kernels",
        ("kernels.triton_hooks",),
        "building Triton kernels on this machine",
        is_for_triton=True,
        builds_kernels=True,
    ),
    Feature(
        "cutlass_rocm",
        ("kernels.cutlass_rocm_hooks",),
        "building CUTLASS and Composable Kernel libraries on this machine",
        needs=("cpp_kernels",),
    ),
    Feature(
        "aot_inductor",
        ("kernels.aoti_hooks",),
        "building AOTInductor's C++ on this machine",
        needs=("cpp_kernels",),
    ),
    Feature("cpu_probes", ("kernels.cpu_isa",), "probing the CPU's vector ISAs as stock Inductor does"),
    Feature(
        "triton_launchers",
        ("kernels.triton_launchers",),
        "building Triton's launcher modules on each machine",
        is_for_triton=True,
    ),
    Feature(
        "timing_checks",
        ("tuning.timing_checks",),
        "not checking timings for other load on the GPU",
        is_for_triton=True,
    ),
    Feature(
        "tuning",
        ("tuning.templates", "tuning.fusions", "tuning.at_codegen", "tuning.at_first_launch"),
        "tuning as stock Inductor does",
        needs=("triton_kernels", "timing_checks"),
        is_for_triton=True,
    ),
    Feature(
        "template_reuse",
        ("tuning.template_reuse",),
        "generating a GEMM's candidates again for each layer",
        is_for_triton=True,
    ),
    Feature(
        "kernel_accesses",
        ("graph.kernel_accesses",),
        "finding out for each call of a Triton kernel what it writes to",
        is_for_triton=True,
    ),
    Feature(
        "early_gemms",
        ("tuning.early_gemms",),
        "starting on each GEMM only once lowering comes to it",
        needs=("tuning",),
        is_for_triton=True,
    ),
    Feature(
        "graph_store",
        (
            "graph.caching.store_hooks",
            "graph.caching.donated_buffers",
            "graph.caching.keys",
            "graph.caching.misses",
            "graph.caching.registered",
        ),
        "not storing whole graphs",
        needs=(CORE, "timing_checks"),
    ),
    Feature(
        GRAPH_STAGES,
        ("graph.aten", "graph.tracing", "link.way"),
        "compiling every graph whole and in this process",
        needs=("graph_store",),
    ),
    Feature(
        "graph_actors",
        ("graph.remote.gpu_index", "tuning.padding"),
        "compiling every graph in this process",
        needs=(GRAPH_STAGES, "cpp_kernels"),
    ),
    Feature(
        "graph_warmup",
        ("frontend.warmup.new_nodes",),
        "starting nothing while Dynamo traces a graph",
        needs=("graph_actors",),
    ),
    Feature("background", ("background.deferral",), "compiling in the foreground", needs=("graph_actors",)),
    Feature(
        "enabled_backend", ("frontend.pipeline",), "compiling graphs whole and in this process under enable()"
    ),
    Feature("pieces", ("frontend.ddp",), "compiling every graph whole", needs=(GRAPH_STAGES,)),
    Feature(DYNAMIC_SIZES, ("frontend.dynamic_sizes",), "not storing which of a job's sizes vary"),
    Feature("memory_report", ("graph.memory_report",), "recording no estimates of peak memory"),
    Feature(
        "worker_warmup",
        ("frontend.warmup.misses",),
        "starting workers only when a frame or a kernel needs them",
    ),
    Feature(
        "triton_warmup", ("frontend.warmup.triton",), "setting Triton up at its first use", is_for_triton=True
    ),
)

# These two have one hook each, on Dynamo. It is installed as the backend is imported, long before the rest.
FRAME_WARMUP = Feature("frame_warmup", (), "starting the cluster only once Dynamo has traced a graph")
STOCK_WRAPPER = Feature("stock_wrapper", (), "using torch's generic wrapper for a backend")

WRAPPING_ORDER = {
    # The graph's facts go last, since the store looks the finished key up.
    "torch._inductor.codecache:compiled_fx_graph_hash": (
        "graph.caching.keys",
        "graph.caching.donated_buffers",
    ),
    # GEMMs' candidates start early for a graph that is only traced too.
    "torch._functorch.aot_autograd:aot_stage2_compile": ("tuning.early_gemms", "graph.tracing"),
    # A miss that is to raise does so before workers are started.
    "torch._inductor.compile_fx:fx_codegen_and_compile": ("graph.caching.misses", "frontend.warmup.misses"),
    # Tuning looks at the kernels after the wait has loaded them.
    "torch._inductor.async_compile:AsyncCompile.wait": ("tuning.at_first_launch", "frontend.lifecycle"),
    # Candidates are built only if no other rank's timings can be used.
    "torch._inductor.select_algorithm:AlgorithmSelectorCache.make_benchmark_fn": (
        "tuning.templates",
        "kernels.cutlass_rocm_hooks",
    ),
}
"""For each function that has several hooks: their modules, from the outermost to the innermost."""


@dataclass
class Installation:
    hooks: list[Hook] = field(default_factory=list)

    missing: dict[Feature, str] = field(default_factory=dict)
    """The features that were left out, each with the cause."""

    def has(self, name: str) -> bool:
        return all(feature.name not in (name, CORE) for feature in self.missing)

    @property
    def has_core(self) -> bool:
        return self.has(CORE)


_installing = threading.RLock()
_missing_early: dict[Feature, str] = {}


def install() -> Installation:
    """Install every feature that this torch allows. Only the first call does anything."""
    with _installing:
        return _install()


def uninstall() -> None:
    """Give torch its own functions back, until the next ``install``. The early hooks stay."""
    with _installing:
        for hook in reversed(_install().hooks):
            hook.remove()
        _install.cache_clear()


def install_early(feature: Feature, hook: Hook) -> None:
    try:
        hook.install()
    except UnsupportedError as error:
        _missing_early[feature] = _cause(error)


@functools.cache
def _install() -> Installation:
    if sys.platform != "linux":
        return Installation(missing={FEATURES[0]: "raycompile supports only Linux"})
    done = Installation(missing=dict(_missing_early))
    for feature in (it for it in FEATURES if has_triton_package() or not it.is_for_triton):
        try:
            done.hooks += _checked_hooks(feature, done)
        except Exception as error:  # A module that no longer fits torch can fail in any way on import.
            if feature.name == CORE:
                return Installation(missing={feature: _cause(error)})
            done.missing[feature] = _cause(error)
    done.hooks.sort(key=_depth, reverse=True)
    for hook in done.hooks:
        hook.install()
    return done


def _checked_hooks(feature: Feature, so_far: Installation) -> list[Hook]:
    for other in so_far.missing:
        if other.name in feature.needs:
            raise UnsupportedError(f"{feature.name} needs {other.name}")
    for hook in (hooks := feature.hooks()):
        hook.check()
    return hooks


def _depth(hook: Hook) -> int:
    """How many of our hooks may wrap this one."""
    order = [_full_name(name) for name in WRAPPING_ORDER.get(hook.target, ())]
    return order.index(hook.wrapper.__module__) if order else 0


def _full_name(module: str) -> str:
    return f"raycompile.{module}"


def _cause(error: Exception) -> str:
    return f"raycompile does not support torch {torch.__version__}: {error}"
