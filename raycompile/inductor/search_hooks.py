"""Hooks on the tuning that is left for a kernel's first launch. It is shared, and its builds start ahead."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.inductor import bench, search, triton_builds, triton_hooks, untrusted
from raycompile.inductor.decision import decide_here
from raycompile.inductor.futures import tuning, tuning_may_stop
from raycompile.inductor.hook import Hook
from raycompile.inductor.scope import holding
from raycompile.inductor.session import Session
from raycompile.jobs.protocol import Priority
from raycompile.report import activity
from raycompile.report.counters import counters

_descending: ContextVar[Any] = ContextVar("raycompile_descending", default=None)


def _session_for(kernel: Any) -> Session | None:
    session = triton_hooks.owner(kernel)
    return session if session and not session.is_serial and kernel.device_props.type == "cuda" else None


def _key(kernel: Any, kind: str, configs: Any) -> str:
    return bench.key(
        bench.scope_of_results(kernel.device_props.index), kind, search.identity(kernel, configs)
    )


def _is_launched_in_a_capture(kernel: Any) -> bool:
    """Then it keeps its first config for good: the CUDA graph holds on to that binary."""
    if not torch.cuda.is_current_stream_capturing():
        return False
    counters.add_reason("cuda_graph_capture")
    kernel.save_cache_hook = None  # Inductor would save that config as a winner.
    return True


def _decide(session: Session, kernel: Any, key: str, measure: Callable[[], Any]) -> Any:
    found = decide_here(session, key, kernel.device_props.index, measure)
    if not found.is_trusted:
        untrusted.note_kernel(kernel)
    return found.value


def _wait(original: Callable[..., None], compiler: Any, names: dict[str, Any]) -> None:
    """A graph's kernels are loaded now, and some will soon ask for their timings one by one."""
    original(compiler, names)
    kernels = [
        value for value in names.values() if isinstance(value, CachingAutotuner) and len(value.launchers) > 1
    ]
    if kernels and (session := _session_for(kernels[0])) is not None:
        keys = (
            _key(kernel, "configs", [launcher.config for launcher in kernel.launchers]) for kernel in kernels
        )
        session.prefetch("tuning", keys)


def _time_all_configs(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """A kernel's first launch takes the fastest of these."""
    if (session := _session_for(kernel)) is None:
        return original(kernel, *args, **kwargs)
    launchers = list(kernel.launchers)
    if _is_launched_in_a_capture(kernel):
        return {launcher: float(rank) for rank, launcher in enumerate(launchers)}
    own: dict[Any, float] = {}

    def measure() -> list[float]:
        counters.add("benchmarked_local", len(launchers))
        own.update(original(kernel, *args, **kwargs))
        return [own[launcher] for launcher in launchers]

    key = _key(kernel, "configs", [launcher.config for launcher in launchers])
    with activity.step(f"timing {kernel.fn.__name__}"):
        timings = _decide(session, kernel, key, measure)
        used = [own[launcher] for launcher in launchers] if own else timings
        search.note_winner(kernel, launchers[used.index(min(used))].config, used)
    if own:
        return own  # Even if another rank was first: later versions have already unloaded our losers.
    kernel.reset_to_zero_args(*args, **kwargs)
    return dict(zip(launchers, timings, strict=True))


def _coordinate_descent(
    original: Callable[..., Any], kernel: Any, launcher: Any, *args: Any, **kwargs: Any
) -> Any:
    """This runs at each launch of a kernel, until its launcher's config is marked as found."""
    if _session_for(kernel) is None or not _is_launched_in_a_capture(kernel):
        with tuning_may_stop(), tuning(), holding(_descending, kernel):
            launcher = original(kernel, launcher, *args, **kwargs)
    # Inductor marks the config that the search returns. Ours is only equal to that of the launcher.
    launcher.config.found_by_coordesc = True
    return launcher


def _descend(
    original: Callable[..., Any], tuner: Any, func: Any, baseline_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """``func`` builds one config and times it."""
    kernel = _descending.get()
    if kernel is None or (session := _session_for(kernel)) is None:
        return original(tuner, func, baseline_config, *args, **kwargs)
    looks_ahead = triton_builds.can_send(session, kernel)
    ahead = search.Lookahead(session, kernel, lambda: Priority.AWAITED)

    def time_one(config: Any) -> float:
        if search.describe(config) in search.unsafe.get(kernel, ()):
            return math.inf
        counters.add("benchmarked_local")
        ms: float = func(config)
        if looks_ahead:
            ahead.note(config, ms)
        return ms

    def measure() -> str:
        try:
            if looks_ahead:
                ahead.move_to(baseline_config)
                if (ms := tuner.lookup_in_cache(baseline_config)) is not None:
                    ahead.note(baseline_config, ms)
            return search.describe(original(tuner, time_one, baseline_config, *args, **kwargs))
        finally:
            ahead.keep_only()

    with activity.step(f"searching {kernel.fn.__name__}"):
        found = _decide(session, kernel, _key(kernel, "descent", [baseline_config]), measure)
        has_moved = found != search.describe(baseline_config)
        search.note_winner(
            kernel, winner := search.revive(found, baseline_config) if has_moved else baseline_config
        )
    return winner


_AUTOTUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner."

HOOKS = [
    Hook("torch._inductor.async_compile:AsyncCompile.wait", ("self", "scope"), _wait),
    Hook(_AUTOTUNER + "benchmark_all_configs", ("self",), _time_all_configs),
    Hook(_AUTOTUNER + "_coordinate_descent_tuning", ("self", "launcher"), _coordinate_descent),
    Hook(
        "torch._inductor.runtime.coordinate_descent_tuner:CoordescTuner.autotune",
        ("self", "func", "baseline_config"),
        _descend,
    ),
]
