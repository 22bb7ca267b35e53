"""Hooks on the scheduler, which times a fusion and its parts before it fuses them."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codecache import PyCodeCache

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.compilation.futures import PromotableFuture, building_candidates
from raycompile.jobs.protocol import Priority
from raycompile.jobs.trial import Method, Trial
from raycompile.kernels import triton_builds
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.torch_api.autotuner import config_from_json
from raycompile.torch_api.hook import Hook
from raycompile.tuning import config_search, gpu_lease, tuning_keys
from raycompile.tuning.decision import Decision, Decisions, TimeItHereError, decide_here

log = logging.getLogger(__name__)

SPILLS_ALLOWED = 8


class _NodesTimedAhead(FeatureState):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)

        self.outlines: set[str] = set()
        """The sizes and operators of the scheduler's nodes that have been sent to be timed alone."""


def times_fusions() -> bool:
    is_renamed = "benchmark_template_fusion" in config._config
    return bool(config.benchmark_template_fusion if is_renamed else config.benchmark_epilogue_fusion)


def _start(compilation: Compilation, module: Any, spills_allowed: int = SPILLS_ALLOWED) -> Decision | None:
    """Time a module that the scheduler has made to be timed, after its kernel's search if it has one."""
    kernel = module.triton_
    if not triton_builds.can_send(compilation, kernel) or not (
        lease := gpu_lease.for_gpu(compilation, kernel.device_props.index)
    ):
        return None
    source = config_search.source_of(kernel)
    key = tuning_keys.key(lease.environment_key, "fusion", source, spills_allowed)
    if key in compilation.state(Decisions).by_key:
        return compilation.state(Decisions).by_key[key]
    configs = kernel.configs or [result.config for result in kernel.compile_results]
    inner = config_search.start(compilation, kernel, "") if config_search.is_searchable(kernel) else None
    if inner is None and len(configs) != 1:
        return None
    with building_candidates():
        only = None if inner else triton_builds.start(compilation, kernel, configs[0], Priority.NEEDED)

    def time(decision: Decision) -> float:
        chosen, binary = configs[0], only
        if inner is not None:
            if (found := decision.result_of_part(inner)) is None:
                if inner.unsafe:
                    return math.inf
                raise TimeItHereError("needs_real_inputs")
            chosen = config_from_json(found["winner"], chosen)
            with building_candidates():
                binary = triton_builds.start(compilation, kernel, chosen, decision.priority)
        assert binary is not None
        if binary.build is not None:
            decision.needs(binary.build)
        if not decision.is_built(binary.build):
            return math.inf
        trial = Trial(Method.FUSION, source, kernel.fn.__name__, entry=binary.entry)
        return decision.timing(decision.start_trial(trial, (chosen, spills_allowed)), module.__file__).ms

    builds = [only.build] if only and only.build else []
    return Decision(compilation, lease, key, "a fusion", time).start(builds, [inner] if inner else [])


def try_to_start(compilation: Compilation, module: Any, *args: int) -> Decision | None:
    try:
        return _start(compilation, module, *args)
    except Exception:  # Inductor repeats this step, and raises the error itself.
        log.debug("cannot send a fusion to be timed", exc_info=True)
        return None


def _possible_fusions(original: Callable[..., Any], scheduler: Any, *args: object, **kwargs: object) -> Any:
    pairs = original(scheduler, *args, **kwargs)
    if (compilation := context.current()) is not None and not compilation.is_serial:
        for module in timed_alone(scheduler, pairs, compilation.state(_NodesTimedAhead).outlines):
            try_to_start(compilation, module)
    return pairs


def timed_alone(scheduler: Any, pairs: Sequence[Any], seen: set[str]) -> Iterator[Any]:
    """For each pair that has a template, the scheduler will stop to tune and time the other node alone.

    These are the modules that it will time. ``seen`` has the outlines of the nodes so far.
    """
    for pair in pairs if times_fusions() else ():
        others = [node for node in pair if not node.is_template()]
        if len(others) != 1 or not any(
            isinstance(it.get_template_node(), ir.MultiTemplateBuffer) for it in pair
        ):
            continue
        try:
            nodes = others[0].get_nodes()
            # Generating code is slow, and each layer of a model would give the same.
            outline = repr(
                [(it.group, sorted(str(origin.target) for origin in it.node.origins)) for it in nodes]
            )
            if outline not in seen and nodes[0].get_device().type == "cuda":
                seen.add(outline)
                yield PyCodeCache.load(
                    scheduler.generate_kernel_code_from_nodes(nodes, benchmark_kernel=True)
                )
        except Exception:  # This was only a head start.
            log.debug("cannot time %s ahead", others, exc_info=True)


def _compile_kernel(original: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """The scheduler builds a fusion in order to time it later, and does not fuse if that fails."""
    with building_candidates():
        future, module = original(*args, **kwargs)
    if (compilation := context.current()) is not None and (times_fusions() or config.benchmark_fusion):
        try_to_start(compilation, module)
    return future, module


def _as_completed(original: Callable[..., Any], futures: Any, *args: object, **kwargs: object) -> Any:
    """The scheduler waits here for pending fusions, without calling ``result``."""
    for future in futures:
        if isinstance(future, PromotableFuture):
            future.promote()
    return activity.each_awaited("builds", original(futures, *args, **kwargs))


def _time_module(
    original: Callable[..., tuple[float, str]],
    backend: Any,
    mod: Any,
    n_spills_threshold: int = SPILLS_ALLOWED,
    *args: object,
    **kwargs: object,
) -> tuple[float, str]:
    compilation = context.current()
    if compilation is None or compilation.is_serial or mod.triton_.device_props.type != "cuda":
        return original(backend, mod, n_spills_threshold, *args, **kwargs)
    decision = try_to_start(compilation, mod, n_spills_threshold)
    if decision is not None:
        decision.promote()
        compilation.do_idle_work(until=decision.done)
    if decision is not None and (ms := decision.result()) is not None:
        return ms, mod.__file__

    def measure() -> float:
        counters.add("benchmarked_local")
        with gpu_lease.paused(compilation), building_candidates():
            return original(backend, mod, n_spills_threshold, *args, **kwargs)[0]

    ms = (
        measure()
        if decision is None
        else decide_here(compilation, decision.key, mod.triton_.device_props.index, measure).value
    )
    return ms, mod.__file__


_SCHEDULER = "torch._inductor.scheduler:"

HOOKS = [
    Hook(_SCHEDULER + "Scheduler.get_possible_fusions", ("self", "nodes"), _possible_fusions),
    Hook(_SCHEDULER + "Scheduler.compile_kernel", ("self",), _compile_kernel),
    Hook(_SCHEDULER + "as_completed", ("fs",), _as_completed),
    Hook(
        "torch._inductor.codegen.triton:TritonScheduling.benchmark_codegened_module",
        ("self", "mod", "n_spills_threshold"),
        _time_module,
    ),
]
