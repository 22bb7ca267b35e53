"""Hooks on the tuning that is left for a kernel's first launch. It is shared, and its builds start ahead."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.compilation.compilation import Compilation
from raycompile.compilation.context import bound
from raycompile.compilation.errors import tuning_may_stop
from raycompile.compilation.futures import building_candidates
from raycompile.jobs.protocol import Priority
from raycompile.kernels import triton_builds, triton_hooks
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.torch_api.autotuner import config_from_json, config_to_json
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.types import TritonConfig
from raycompile.tuning import config_search, timing_checks, tuning_keys
from raycompile.tuning.decision import decide_here

_descending: ContextVar[Any] = ContextVar("raycompile_descending", default=None)


def _compilation_of(kernel: CachingAutotuner) -> Compilation | None:
    compilation = triton_hooks.owner(kernel)
    return (
        compilation
        if compilation and not compilation.is_serial and kernel.device_props.type == "cuda"
        else None
    )


def _key(kernel: CachingAutotuner, kind: str, configs: Any) -> str:
    return tuning_keys.key(
        tuning_keys.timing_environment(kernel.device_props.index),
        kind,
        tuning_keys.kernel_identity(kernel, configs),
    )


def _is_launched_in_a_capture(kernel: CachingAutotuner) -> bool:
    """Then it keeps its first config for good: the CUDA graph holds on to that binary."""
    if not torch.cuda.is_current_stream_capturing():
        return False
    counters.add_reason("cuda_graph_capture")
    kernel.save_cache_hook = None  # Inductor would save that config as a winner.
    return True


def _decide(compilation: Compilation, kernel: CachingAutotuner, key: str, measure: Callable[[], Any]) -> Any:
    found = decide_here(compilation, key, kernel.device_props.index, measure)
    if not found.is_trusted:
        timing_checks.note_kernel(kernel)
    return found.value


def _wait(original: Callable[..., None], compiler: Any, names: dict[str, Any]) -> None:
    """A graph's kernels are loaded now, and some will soon ask for their timings one by one."""
    original(compiler, names)
    kernels = [
        value for value in names.values() if isinstance(value, CachingAutotuner) and len(value.launchers) > 1
    ]
    if kernels and (compilation := _compilation_of(kernels[0])) is not None:
        keys = (
            _key(kernel, "configs", [launcher.config for launcher in kernel.launchers]) for kernel in kernels
        )
        compilation.store.prefetch("tuning", keys)


def _time_all_configs(
    original: Callable[..., Any], kernel: CachingAutotuner, *args: object, **kwargs: object
) -> Any:
    """A kernel's first launch takes the fastest of these."""
    if (compilation := _compilation_of(kernel)) is None:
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
        timings = _decide(compilation, kernel, key, measure)
        used = [own[launcher] for launcher in launchers] if own else timings
        config_search.note_winner(kernel, launchers[used.index(min(used))].config, used)
    if own:
        return own  # Even if another rank was first: later versions have already unloaded our losers.
    kernel.reset_to_zero_args(*args, **kwargs)
    return dict(zip(launchers, timings, strict=True))


def _coordinate_descent(
    original: Callable[..., Any], kernel: CachingAutotuner, launcher: Any, *args: object, **kwargs: object
) -> Any:
    """This runs at each launch of a kernel, until its launcher's config is marked as found."""
    if _compilation_of(kernel) is None or not _is_launched_in_a_capture(kernel):
        with tuning_may_stop(), building_candidates(), bound(_descending, kernel):
            launcher = original(kernel, launcher, *args, **kwargs)
    # Inductor marks the config that the search returns. Ours is only equal to that of the launcher.
    launcher.config.found_by_coordesc = True
    return launcher


def _descend(
    original: Callable[..., Any],
    tuner: Any,
    func: Any,
    baseline_config: TritonConfig,
    *args: object,
    **kwargs: object,
) -> Any:
    """``func`` builds one config and times it."""
    kernel = _descending.get()
    if kernel is None or (compilation := _compilation_of(kernel)) is None:
        return original(tuner, func, baseline_config, *args, **kwargs)
    looks_ahead = triton_builds.can_send(compilation, kernel)
    ahead = config_search.Lookahead(compilation, kernel, lambda: Priority.AWAITED)

    def time_one(config: TritonConfig) -> float:
        if config_to_json(config) in config_search.unsafe.get(kernel, ()):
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
            return config_to_json(original(tuner, time_one, baseline_config, *args, **kwargs))
        finally:
            ahead.keep_only()

    with activity.step(f"searching {kernel.fn.__name__}"):
        found = _decide(compilation, kernel, _key(kernel, "descent", [baseline_config]), measure)
        has_moved = found != config_to_json(baseline_config)
        config_search.note_winner(
            kernel, winner := config_from_json(found, baseline_config) if has_moved else baseline_config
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
