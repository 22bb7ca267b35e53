"""Hooks on the tuning of pointwise and reduction kernels, which stock does at each kernel's first launch.

Where made-up inputs will do, a kernel is searched on a tuning actor from the moment that codegen emits it,
beside all the others. The rest are timed at their first launch, with their builds started ahead.
"""

import itertools
import logging
import math
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.dependencies import MemoryDep
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from raycompile.inductor import bench, scope, search, triton_builds, triton_hooks
from raycompile.inductor.decision import Decision, decide_here
from raycompile.inductor.futures import HurriedFuture, KernelFuture, tuning, tuning_may_stop
from raycompile.inductor.hook import Hook
from raycompile.inductor.scope import holding
from raycompile.inductor.session import Session
from raycompile.jobs.protocol import Priority
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.workers.timing import settle

log = logging.getLogger(__name__)

_MOST_GUESSES = 24

_descending: ContextVar[Any] = ContextVar("raycompile_descending", default=None)

# By kernel: the configs that crashed or hung on an actor, which the search at its first launch passes over.
_unsafe: "weakref.WeakKeyDictionary[Any, set[object]]" = weakref.WeakKeyDictionary()


class _Searched(HurriedFuture):
    """A kernel that is loaded with its winner alone. If the search gives none, it is loaded as any other.

    A winner that is not final is one more config for the search at the first launch. That search then tends
    to start where this one ended, among configs that are all built.
    """

    what = "tuning"

    def __init__(self, session: Session, kernel: Any, decision: Decision, is_final: bool) -> None:
        super().__init__()
        self._session, self._kernel, self._decision = session, kernel, decision
        self._loading: KernelFuture | None = None
        self._is_final, self._is_awaited = is_final, False
        self._started_at = time.monotonic_ns()
        self._save: Callable[[], None] | None = None
        _ = kernel.fn.cache_key  # Parses the source, on this thread.
        decision.add_done_callback(self._on_decided)

    def hurry(self) -> None:
        self._is_awaited = True
        (self._loading or self._decision).hurry()

    def result(self, timeout: float | None = None) -> Any:
        answer = super().result(timeout)
        if self._save is not None:
            self._save()  # On the compiling thread, where Inductor gathers its cache artifacts.
        return answer

    def _on_decided(self, decision: Future[Any]) -> None:
        kernel = self._kernel
        try:
            found = Future.result(decision)
            _shun(kernel, set(found["unsafe"]) if found else self._decision.unsafe)
            if found is not None:
                winner = search.revive(found["winner"], kernel.configs[0])
                if not self._is_final:
                    kernel.configs = list(
                        {search.describe(it): it for it in (*kernel.configs, winner)}.values()
                    )
                else:
                    if kernel.save_cache_hook:
                        took_ns = time.monotonic_ns() - self._started_at
                        self._save = partial(kernel.save_cache_hook, winner, took_ns, search.descends(kernel))
                    settle(kernel, winner)
                    _note_winner(kernel, winner)
            self._loading = triton_hooks.submit_kernel(self._session, kernel)
        except BaseException as error:
            self.set_exception(error)
            return
        if self._is_awaited:
            self._loading.hurry()
        self._loading.add_done_callback(self._on_built)

    def _on_built(self, loading: Future[Any]) -> None:
        if error := loading.exception():
            self.set_exception(error)
        else:
            self.set_result(Future.result(loading))


def _note_winner(kernel: Any, config: Any, timings: Collection[float] = ()) -> None:
    fields = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    winner = ", ".join(f"{name}={value}" for name, value in fields.items())
    activity.note_winner(kernel.fn.__name__, winner, timings)


def _shun(kernel: Any, unsafe: set[object]) -> None:
    """If every config is unsafe, the fault lies with the made-up inputs or with that GPU."""
    if safe := [config for config in kernel.configs if search.describe(config) not in unsafe]:
        kernel.configs, _unsafe[kernel] = safe, unsafe


def _dependence_on_data(generator: Any) -> str:
    """``none``, ``reads`` if only the addresses that it reads depend on data, or else ``more``."""
    if type(generator) is not TritonKernel or any(map(free_unbacked_symbols, generator.numels.values())):
        return "more"

    def depends(accesses: Any) -> bool:
        exact = [access for access in accesses if isinstance(access, MemoryDep)]
        return any(access.is_indirect() or free_unbacked_symbols(access.index) for access in exact)

    nodes = list(generator.features.scheduler_nodes())
    if any(depends(node.read_writes.writes) for node in nodes):
        return "more"
    return "reads" if any(depends(node.read_writes.reads) for node in nodes) else "none"


def _define_kernel(
    original: Callable[..., Any], backend: Any, src_code: str, node_schedule: Any, kernel: Any
) -> Any:
    """Codegen sends the kernel out within this call, while it still knows the kernel's inputs."""

    def inputs() -> str:
        return f"\n{kernel.imports_for_benchmark_kernel()}{kernel.codegen_kernel_benchmark(0).getvalue()}"

    def submit(session: Session, loaded: Any) -> HurriedFuture:
        try:
            if (
                session.is_tuning_widely
                and triton_builds.can_send(session, loaded)
                and search.is_searchable(loaded)
            ):
                dependence = _dependence_on_data(kernel)
                is_worth_it = dependence == "none" or (dependence == "reads" and search.descends(loaded))
                if is_worth_it and (decision := search.start(session, loaded, inputs)):
                    return _Searched(session, loaded, decision, is_final=dependence == "none")
                return _submit_with_guesses(session, loaded)
        except Exception:  # It is then tuned at its first launch.
            log.debug("cannot tune a kernel ahead", exc_info=True)
        return triton_hooks.submit_kernel(session, loaded)

    if scope.current() is None:
        return original(backend, src_code, node_schedule, kernel)
    with holding(triton_hooks.submitter, submit):
        return original(backend, src_code, node_schedule, kernel)


def _submit_with_guesses(session: Session, kernel: Any) -> KernelFuture:
    future = triton_hooks.submit_kernel(session, kernel)
    if search.descends(kernel):
        guesses = (other for config in kernel.configs for other in search.neighbours(kernel, config))
        with tuning():
            triton_builds.start_all(
                session, kernel, itertools.islice(guesses, _MOST_GUESSES), Priority.SPECULATIVE
            )
    return future


def _session_for(kernel: Any) -> Session | None:
    session = triton_hooks.owner(kernel)
    return session if session and not session.is_serial and kernel.device_props.type == "cuda" else None


def _key(kernel: Any, kind: str, configs: Any) -> str:
    return bench.key(
        bench.scope_of_results(kernel.device_props.index), kind, search.identity(kernel, configs)
    )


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
    own: dict[Any, float] = {}

    def measure() -> list[float]:
        counters.add("benchmarked_local", len(launchers))
        own.update(original(kernel, *args, **kwargs))
        return [own[launcher] for launcher in launchers]

    key = _key(kernel, "configs", [launcher.config for launcher in launchers])
    with activity.step(f"timing {kernel.fn.__name__}"):
        timings = decide_here(session, key, kernel.device_props.index, measure)
        used = [own[launcher] for launcher in launchers] if own else timings
        _note_winner(kernel, launchers[used.index(min(used))].config, used)
    if own:
        return own  # Even if another rank was first: later versions have already unloaded our losers.
    kernel.reset_to_zero_args(*args, **kwargs)
    return dict(zip(launchers, timings, strict=True))


def _coordinate_descent(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    """This runs at a kernel's first launch, outside the compile of any graph."""
    with tuning_may_stop(), tuning(), holding(_descending, kernel):
        return original(kernel, *args, **kwargs)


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
        if search.describe(config) in _unsafe.get(kernel, ()):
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
        found = decide_here(
            session, _key(kernel, "descent", [baseline_config]), kernel.device_props.index, measure
        )
        has_moved = found != search.describe(baseline_config)
        _note_winner(
            kernel, winner := search.revive(found, baseline_config) if has_moved else baseline_config
        )
    return winner


_AUTOTUNER = "torch._inductor.runtime.triton_heuristics:CachingAutotuner."

HOOKS = [
    Hook(
        "torch._inductor.codegen.triton:TritonScheduling.define_kernel",
        ("self", "src_code", "node_schedule", "kernel"),
        _define_kernel,
    ),
    Hook("torch._inductor.async_compile:AsyncCompile.wait", ("self", "scope"), _wait),
    Hook(_AUTOTUNER + "benchmark_all_configs", ("self",), _time_all_configs),
    Hook(_AUTOTUNER + "_coordinate_descent_tuning", ("self",), _coordinate_descent),
    Hook(
        "torch._inductor.runtime.coordinate_descent_tuner:CoordescTuner.autotune",
        ("self", "func", "baseline_config"),
        _descend,
    ),
]
