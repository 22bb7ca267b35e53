"""Hooks on the scheduler, which times a fusion and its parts before it fuses them."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codecache import PyCodeCache

from raycompile.inductor import bench as benches
from raycompile.inductor import rehearsal, scope, search, triton_builds
from raycompile.inductor.decision import Decision, TimeItHereError, decide_here
from raycompile.inductor.futures import HurriedFuture, tuning
from raycompile.inductor.hook import Hook
from raycompile.inductor.session import Session
from raycompile.jobs.protocol import Priority
from raycompile.jobs.trial import Method, Trial
from raycompile.report import activity
from raycompile.report.counters import counters

log = logging.getLogger(__name__)

_SPILLS_ALLOWED = 8


def _times_fusions() -> bool:
    is_renamed = "benchmark_template_fusion" in config._config
    return bool(config.benchmark_template_fusion if is_renamed else config.benchmark_epilogue_fusion)


def _start(session: Session, module: Any, spills_allowed: int = _SPILLS_ALLOWED) -> Decision | None:
    """Time a module that the scheduler has made to be timed, after its kernel's search if it has one."""
    kernel = module.triton_
    if not triton_builds.can_send(session, kernel) or not (bench := session.bench(kernel.device_props.index)):
        return None
    source = search.source_of(kernel)
    key = benches.key(bench.scope, "fusion", source, spills_allowed)
    if key in bench.decisions:
        return bench.decisions[key]
    configs = kernel.configs or [result.config for result in kernel.compile_results]
    inner = search.start(session, kernel, lambda: "") if search.is_searchable(kernel) else None
    if inner is None and len(configs) != 1:
        return None
    with tuning():
        only = None if inner else triton_builds.start(session, kernel, configs[0], Priority.NEEDED)

    def time(decision: Decision) -> float:
        chosen, candidate = configs[0], only
        if inner is not None:
            if (found := decision.take_part(inner)) is None:
                if inner.unsafe:
                    return math.inf
                raise TimeItHereError("needs_real_inputs")
            chosen = search.revive(found["winner"], chosen)
            with tuning():
                candidate = triton_builds.start(session, kernel, chosen, decision.priority)
        assert candidate is not None
        if candidate.build is not None:
            decision.wants(candidate.build)
        if not decision.is_built(candidate.build):
            return math.inf
        trial = Trial(Method.FUSION, source, kernel.fn.__name__, entry=candidate.entry)
        return decision.timing(decision.start_trial(trial, (chosen, spills_allowed)), module.__file__).ms

    builds = [only.build] if only and only.build else []
    return Decision(session, bench, key, "a fusion", time).start(builds, [inner] if inner else [])


def _try_to_start(session: Session, module: Any, *args: int) -> Decision | None:
    try:
        return _start(session, module, *args)
    except Exception:  # Inductor meets it again.
        log.debug("cannot send a fusion to be timed", exc_info=True)
        return None


def _possible_fusions(original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    """For each pair that has a template, the scheduler will stop to tune and time the other node alone."""
    pairs = original(scheduler, *args, **kwargs)
    session = scope.current()
    if session is not None and not session.is_serial and _times_fusions():
        for pair in pairs:
            others = [node for node in pair if not node.is_template()]
            if len(others) == 1 and any(
                isinstance(node.get_template_node(), ir.MultiTemplateBuffer) for node in pair
            ):
                _start_alone(session, scheduler, others[0].get_nodes())
    return pairs


def _start_alone(session: Session, scheduler: Any, nodes: Sequence[Any]) -> None:
    try:
        # Generating code is slow, and each layer of a model would give the same.
        likeness = repr(
            [(node.group, sorted(str(origin.target) for origin in node.node.origins)) for node in nodes]
        )
        if likeness not in session.seen_nodes and nodes[0].get_device().type == "cuda":
            session.seen_nodes.add(likeness)
            _start(
                session,
                PyCodeCache.load(scheduler.generate_kernel_code_from_nodes(nodes, benchmark_kernel=True)),
            )
    except Exception:  # This was only a head start.
        log.debug("cannot time %s ahead", nodes, exc_info=True)


def _compile_kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The scheduler builds a fusion in order to time it later, and does not fuse if that fails."""
    with tuning():
        future, module = original(*args, **kwargs)
    if (session := scope.current()) is not None and (_times_fusions() or config.benchmark_fusion):
        _try_to_start(session, module)
    return future, module


def _as_completed(original: Callable[..., Any], futures: Any, *args: Any, **kwargs: Any) -> Any:
    """The scheduler waits here for pending fusions, without calling ``result``."""
    for future in futures:
        if isinstance(future, HurriedFuture):
            future.hurry()
    return activity.each_awaited("builds", original(futures, *args, **kwargs))


def _time_module(
    original: Callable[..., tuple[float, str]],
    backend: Any,
    mod: Any,
    n_spills_threshold: int = _SPILLS_ALLOWED,
    *args: Any,
    **kwargs: Any,
) -> tuple[float, str]:
    session = scope.current()
    if session is None or session.is_serial or mod.triton_.device_props.type != "cuda":
        return original(backend, mod, n_spills_threshold, *args, **kwargs)
    decision = _try_to_start(session, mod, n_spills_threshold)
    if decision is not None:
        decision.hurry()
        rehearsal.use_the_wait(session, decision.done)
    if decision is not None and (ms := decision.result()) is not None:
        return ms, mod.__file__

    def measure() -> float:
        counters.add("benchmarked_local")
        with session.gpu_held(), tuning():
            return original(backend, mod, n_spills_threshold, *args, **kwargs)[0]

    ms = (
        measure()
        if decision is None
        else decide_here(session, decision.key, mod.triton_.device_props.index, measure).value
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
