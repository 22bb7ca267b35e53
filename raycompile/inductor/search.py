"""The search for a kernel's best config: among Inductor's first choices, then by coordinate descent."""

import builtins
import copy
import json
import math
import re
import symtable
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
from torch._inductor.runtime.coordinate_descent_tuner import get_field, set_field
from torch._inductor.runtime.hints import HeuristicType

from raycompile.client.ticket import Build
from raycompile.inductor import bench as benches
from raycompile.inductor import triton_builds
from raycompile.inductor.decision import FAILED, Decision, TimeItHereError
from raycompile.inductor.futures import tuning
from raycompile.inductor.session import Session
from raycompile.inductor.triton_builds import Candidate
from raycompile.jobs.protocol import Priority
from raycompile.jobs.trial import Method, Timing, Trial
from raycompile.report import activity

_SEARCHED = (HeuristicType.POINTWISE, HeuristicType.REDUCTION, HeuristicType.PERSISTENT_REDUCTION)
_LIBRARIES = {"tl", "tl_math", "libdevice", "triton_helpers", *vars(builtins)}
_GPU_INDEX = re.compile(
    r"(type='cuda', index=|device='cuda:|_DeviceGuard\(|set_device\(|raw_stream\(|stream(?=\d))\d+"
)
_INDEX_VARIABLE = re.compile(r"\b([xyz]|r\d_)\d+\b")

unsafe: "weakref.WeakKeyDictionary[Any, set[object]]" = weakref.WeakKeyDictionary()
"""By kernel: the configs that crashed or hung on an actor, which its first launch passes over."""


def for_gpu_0(source: str) -> str:
    """No line moves, so Triton's hash stays the same."""
    return _GPU_INDEX.sub(r"\g<1>0", source)


def source_of(kernel: Any) -> str:
    return for_gpu_0(Path(kernel.fn.fn.__code__.co_filename).read_text(encoding="utf-8"))


def describe(config: Any) -> str:
    return json.dumps([config.kwargs, config.num_warps, config.num_stages], sort_keys=True, default=repr)


def revive(description: str, like: Any) -> Any:
    config = copy.deepcopy(like)
    kwargs, config.num_warps, config.num_stages = json.loads(description)
    config.kwargs.update(kwargs)
    return config


def _uses_its_modules_names(source: str) -> bool:
    """Whether it calls a function or reads a constant beside it. Triton's hash of the kernel covers those."""
    (function,) = symtable.symtable(source, "kernel", "exec").get_children()
    assert isinstance(function, symtable.Function)
    return not _LIBRARIES.issuperset(function.get_globals())


def identity(kernel: Any, configs: Iterable[Any]) -> tuple[object, ...]:
    """Leaves out names, so that a kernel which the scheduler has tuned under others is not tuned again."""
    numbers: dict[str, int] = {}
    body = _INDEX_VARIABLE.sub(
        lambda match: f"{match[1]}{numbers.setdefault(match[0], len(numbers))}",
        kernel.fn.src.partition("(")[2],
    )
    meta = {name: value for name, value in kernel.triton_meta.items() if name != "device"}
    search = {
        name: value for name, value in kernel.inductor_meta.items() if name.startswith("coordinate_descent")
    }
    return (
        body,
        kernel.fn.cache_key if _uses_its_modules_names(kernel.fn.src) else None,
        meta,
        kernel.size_hints,
        search,
        [describe(config) for config in configs],
    )


def note_winner(kernel: Any, config: Any, timings: Collection[float] = ()) -> None:
    fields = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    winner = ", ".join(f"{name}={value}" for name, value in fields.items())
    activity.note_winner(kernel.fn.__name__, winner, timings)


def shun(kernel: Any, crashed: set[object]) -> None:
    """If every config is unsafe, the fault lies with the made-up inputs or with that GPU."""
    if safe := [config for config in kernel.configs if describe(config) not in crashed]:
        kernel.configs, unsafe[kernel] = safe, crashed


def key(scope: str, kernel: Any) -> str:
    """Of the decision that ``start`` makes."""
    return benches.key(scope, "search ahead", identity(kernel, kernel.configs))


def descends(kernel: Any) -> bool:
    return bool(kernel.inductor_meta.get("coordinate_descent_tuning")) and kernel.heuristic_type in _SEARCHED


def is_searchable(kernel: Any) -> bool:
    """It has tuning to do, of the plain kind."""
    return (
        kernel.heuristic_type in _SEARCHED
        and (len(kernel.configs or ()) > 1 or (bool(kernel.configs) and descends(kernel)))
        and (kernel.autotune_cache_info or {}).get("autotune_cache_state") != "hit"
        and type(kernel).__name__ == "CachingAutotuner"
        and not kernel.deterministic_mode
        and not any(
            name.startswith(("strict_", "combo_")) and value for name, value in kernel.inductor_meta.items()
        )
    )


def neighbours(kernel: Any, config: Any) -> Iterator[Any]:
    tuner = kernel.coordesc_tuner
    for field in tuner.tunable_fields:
        if (value := get_field(config, field)) is not None:
            for other in tuner.get_neighbour_values(field, value):
                set_field(neighbour := copy.deepcopy(config), field, other)
                if tuner.is_valid_config(neighbour):
                    yield neighbour


class Lookahead:
    """Coordinate descent tries one config at a time. This builds all that its next steps may try."""

    def __init__(self, session: Session, kernel: Any, priority: Callable[[], Priority]) -> None:
        self._session, self._kernel, self._priority = session, kernel, priority
        self._candidates: dict[str, Candidate] = {}
        self._best_ms = math.inf

    def candidate(self, config: Any, priority: Priority) -> Candidate:
        known = self._candidates.get(name := describe(config))
        with tuning():
            if known is None or (known.build and known.build.cancelled()):
                self._candidates[name] = triton_builds.start(self._session, self._kernel, config, priority)
            elif known.build and not known.build.done() and priority < known.build.order.priority:
                self._candidates[name] = triton_builds.start(self._session, self._kernel, config, priority)
                self._session.cancel([known.build])
        return self._candidates[name]

    def note(self, config: Any, ms: float) -> None:
        if self._kernel.coordesc_tuner.has_improvement(self._best_ms, ms):
            self._best_ms = ms
            self.move_to(config)

    def move_to(self, config: Any) -> None:
        wanted = {describe(other): other for other in (config, *neighbours(self._kernel, config))}
        self.keep_only(wanted)
        for other in wanted.values():
            self.candidate(other, self._priority())

    def keep_only(self, wanted: Iterable[str] = ()) -> None:
        unwanted: list[Build] = []
        for name in self._candidates.keys() - set(wanted):
            if (build := self._candidates[name].build) and not build.done():
                unwanted.append(build)
                del self._candidates[name]
        self._session.cancel(unwanted)


def start(session: Session, kernel: Any, inputs: Callable[[], str]) -> Decision | None:
    """Search on a tuning actor, on random inputs. ``inputs`` gives any source that ``get_args`` needs.

    Resolves to the descriptions of the ``winner``, and of the ``unsafe`` configs that crashed or hung.
    """
    if (bench := session.bench(kernel.device_props.index)) is None:
        return None
    if (name := key(bench.scope, kernel)) in bench.decisions:
        return bench.decisions[name]
    search = _Search(session, kernel, source_of(kernel) + for_gpu_0(inputs()))
    return Decision(session, bench, name, kernel.fn.__name__, search.run).start(search.first_builds)


class _Search:
    def __init__(self, session: Session, kernel: Any, source: str) -> None:
        self._kernel, self._source = kernel, source
        self._configs = list(kernel.configs)
        self._descends = descends(kernel)
        self._ahead = Lookahead(session, kernel, self._priority_of_neighbours)
        self._decision: Decision
        # This parses the source, which Python 3.11 cannot do on two threads at once.
        first = [self._ahead.candidate(config, Priority.NEEDED) for config in self._configs]
        self.first_builds = [candidate.build for candidate in first if candidate.build]

    def _priority_of_neighbours(self) -> Priority:
        return Priority.AWAITED if self._decision.is_awaited else Priority.SPECULATIVE

    def run(self, decision: Decision) -> dict[str, object]:
        self._decision = decision
        try:
            best, best_ms = self._best_of_first()
            if self._descends:
                best = self._descend(best, best_ms)
        finally:
            self._ahead.keep_only()
        return {"winner": describe(best), "unsafe": list(decision.unsafe)}

    def _best_of_first(self) -> tuple[Any, float]:
        timings = {describe(config): (config, self._time(config)) for config in self._configs}
        for _, timing in list(timings.values()):
            if timing.derived and describe(config := cloudpickle.loads(timing.derived)) not in timings:
                timings[describe(config)] = config, self._time(config)
        best, timing = min(timings.values(), key=lambda pair: pair[1].ms)
        if self._decision.unsafe >= timings.keys() or all(timing is FAILED for _, timing in timings.values()):
            raise TimeItHereError("needs_real_inputs")
        self._tuner = copy.copy(self._kernel.coordesc_tuner)
        self._tuner.cached_benchmark_results = {}
        for config, other in timings.values():
            self._tuner.cache_benchmark_result(config, other.ms)
        return best, timing.ms

    def _descend(self, best: Any, best_ms: float) -> Any:
        errors: list[Exception] = []

        def time(config: Any) -> float:
            try:
                ms = math.inf if errors else self._time(config).ms
            except Exception as error:  # The tuner would take it for a slow config, and go on.
                errors.append(error)
                return math.inf
            self._ahead.note(config, ms)
            return ms

        self._ahead.note(best, best_ms)
        best = self._tuner.autotune(time, best, best_ms)
        if errors:
            raise errors[0]
        return best

    def _time(self, config: Any) -> Timing:
        decision = self._decision
        candidate = self._ahead.candidate(config, decision.priority)
        if candidate.build is not None:
            decision.wants(candidate.build)
        if not decision.is_built(candidate.build):
            return FAILED
        trial = Trial(Method.CONFIG, self._source, self._kernel.fn.__name__, entry=candidate.entry)
        return decision.timing(decision.start_trial(trial, config), describe(config))
