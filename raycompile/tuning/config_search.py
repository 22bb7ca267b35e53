"""The search for a kernel's best config: among Inductor's first choices, then by coordinate descent."""

import copy
import math
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TypedDict

import cloudpickle
from torch._inductor.runtime.coordinate_descent_tuner import get_field, set_field
from torch._inductor.runtime.hints import HeuristicType
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from raycompile.client.ticket import Build
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.futures import building_candidates
from raycompile.jobs.protocol import Priority
from raycompile.jobs.trial import Method, Timing, Trial
from raycompile.kernels import triton_builds
from raycompile.kernels.triton_builds import Binary
from raycompile.report import activity
from raycompile.torch_api.autotuner import config_to_json
from raycompile.torch_api.types import TritonConfig
from raycompile.tuning import gpu_lease, tuning_keys
from raycompile.tuning.decision import FAILED, Decision, Decisions, TimeItHereError

_SEARCHED = (HeuristicType.POINTWISE, HeuristicType.REDUCTION, HeuristicType.PERSISTENT_REDUCTION)
_GPU_INDEX = re.compile(
    r"(type='cuda', index=|device='cuda:|_DeviceGuard\(|set_device\(|raw_stream\(|stream(?=\d))\d+"
)

unsafe: "weakref.WeakKeyDictionary[CachingAutotuner, set[object]]" = weakref.WeakKeyDictionary()
"""By kernel: the configs that crashed or hung on an actor, which its first launch passes over."""


class SearchResult(TypedDict):
    """It is stored as JSON. Each config is in the form that ``config_to_json`` gives."""

    winner: str

    unsafe: list[object]
    """The configs that crashed or hung."""


def for_gpu_0(source: str) -> str:
    """A tuning actor sees one GPU, so indices become 0. No line moves, so Triton's hash stays the same."""
    return _GPU_INDEX.sub(r"\g<1>0", source)


def source_of(kernel: CachingAutotuner) -> str:
    return for_gpu_0(Path(kernel.fn.fn.__code__.co_filename).read_text(encoding="utf-8"))


def note_winner(kernel: CachingAutotuner, config: TritonConfig, timings: Collection[float] = ()) -> None:
    fields = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
    winner = ", ".join(f"{name}={value}" for name, value in fields.items())
    activity.note_winner(kernel.fn.__name__, winner, timings)


def drop_crashed_configs(kernel: CachingAutotuner, crashed: set[object]) -> None:
    """Drops none if all crashed: the fault then lies with the made-up inputs or with that GPU."""
    if safe := [config for config in kernel.configs if config_to_json(config) not in crashed]:
        kernel.configs, unsafe[kernel] = safe, crashed


def descends(kernel: CachingAutotuner) -> bool:
    return bool(kernel.inductor_meta.get("coordinate_descent_tuning")) and kernel.heuristic_type in _SEARCHED


def is_searchable(kernel: CachingAutotuner) -> bool:
    """Whether it is an ordinary pointwise or reduction kernel that still has configs to choose among."""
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


def neighbours(kernel: CachingAutotuner, config: TritonConfig) -> Iterator[TritonConfig]:
    tuner = kernel.coordesc_tuner
    for field in tuner.tunable_fields:
        if (value := get_field(config, field)) is not None:
            for other in tuner.get_neighbour_values(field, value):
                set_field(neighbour := copy.deepcopy(config), field, other)
                if tuner.is_valid_config(neighbour):
                    yield neighbour


class Lookahead:
    """Coordinate descent tries one config at a time. This builds all that its next steps may try."""

    def __init__(
        self, compilation: Compilation, kernel: CachingAutotuner, priority: Callable[[], Priority]
    ) -> None:
        self._compilation, self._kernel, self._priority = compilation, kernel, priority
        self._binaries: dict[str, Binary] = {}
        self._best_ms = math.inf

    def binary(self, config: TritonConfig, priority: Priority) -> Binary:
        known = self._binaries.get(name := config_to_json(config))
        with building_candidates():
            if known is None or (known.build and known.build.cancelled()):
                self._binaries[name] = triton_builds.start(self._compilation, self._kernel, config, priority)
            elif known.build and not known.build.done() and priority < known.build.request.priority:
                self._binaries[name] = triton_builds.start(self._compilation, self._kernel, config, priority)
                self._compilation.builds.cancel([known.build])
        return self._binaries[name]

    def note(self, config: TritonConfig, ms: float) -> None:
        if self._kernel.coordesc_tuner.has_improvement(self._best_ms, ms):
            self._best_ms = ms
            self.move_to(config)

    def move_to(self, config: TritonConfig) -> None:
        wanted = {config_to_json(other): other for other in (config, *neighbours(self._kernel, config))}
        self.keep_only(wanted)
        for other in wanted.values():
            self.binary(other, self._priority())

    def keep_only(self, wanted: Iterable[str] = ()) -> None:
        unwanted: list[Build] = []
        for name in self._binaries.keys() - set(wanted):
            if (build := self._binaries[name].build) and not build.done():
                unwanted.append(build)
                del self._binaries[name]
        self._compilation.builds.cancel(unwanted)


def start(compilation: Compilation, kernel: CachingAutotuner, inputs: str) -> Decision | None:
    """Search on a tuning actor, on random inputs. ``inputs`` is any source that ``get_args`` needs.

    The decision resolves to a SearchResult.
    """
    if (lease := gpu_lease.for_gpu(compilation, kernel.device_props.index)) is None:
        return None
    if (name := tuning_keys.search_key(lease.environment_key, kernel)) in compilation.state(Decisions).by_key:
        return compilation.state(Decisions).by_key[name]
    search = _Search(compilation, kernel, source_of(kernel) + for_gpu_0(inputs))
    return Decision(compilation, lease, name, kernel.fn.__name__, search.run).start(search.first_builds)


class _Search:
    def __init__(self, compilation: Compilation, kernel: CachingAutotuner, source: str) -> None:
        self._kernel, self._source = kernel, source
        self._configs = list(kernel.configs)
        self._descends = descends(kernel)
        self._ahead = Lookahead(compilation, kernel, self._priority_of_neighbours)
        self._decision: Decision
        # This parses the source, which Python 3.11 cannot do on two threads at once.
        first = [self._ahead.binary(config, Priority.NEEDED) for config in self._configs]
        self.first_builds = [binary.build for binary in first if binary.build]

    def _priority_of_neighbours(self) -> Priority:
        return Priority.AWAITED if self._decision.is_awaited else Priority.SPECULATIVE

    def run(self, decision: Decision) -> SearchResult:
        self._decision = decision
        try:
            best, best_ms = self._best_of_first()
            if self._descends:
                best = self._descend(best, best_ms)
        finally:
            self._ahead.keep_only()
        return {"winner": config_to_json(best), "unsafe": list(decision.unsafe)}

    def _best_of_first(self) -> tuple[TritonConfig, float]:
        timings = {config_to_json(config): (config, self._time(config)) for config in self._configs}
        for _, timing in list(timings.values()):
            if timing.derived and config_to_json(config := cloudpickle.loads(timing.derived)) not in timings:
                timings[config_to_json(config)] = config, self._time(config)
        best, timing = min(timings.values(), key=lambda pair: pair[1].ms)
        if self._decision.unsafe >= timings.keys() or all(timing is FAILED for _, timing in timings.values()):
            raise TimeItHereError("needs_real_inputs")
        self._tuner = copy.copy(self._kernel.coordesc_tuner)
        self._tuner.cached_benchmark_results = {}
        for config, other in timings.values():
            self._tuner.cache_benchmark_result(config, other.ms)
        return best, timing.ms

    def _descend(self, best: TritonConfig, best_ms: float) -> TritonConfig:
        errors: list[Exception] = []

        def time(config: TritonConfig) -> float:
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

    def _time(self, config: TritonConfig) -> Timing:
        decision = self._decision
        binary = self._ahead.binary(config, decision.priority)
        if binary.build is not None:
            decision.needs(binary.build)
        if not decision.is_built(binary.build):
            return FAILED
        trial = Trial(Method.CONFIG, self._source, self._kernel.fn.__name__, entry=binary.entry)
        return decision.timing(decision.start_trial(trial, config), config_to_json(config))
