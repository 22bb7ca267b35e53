"""Hooks on the choice among the candidates for a GEMM, a convolution or another template."""

import concurrent.futures
import enum
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch._inductor import config, select_algorithm

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.compilation.context import bound
from raycompile.compilation.errors import StopTuning
from raycompile.compilation.futures import KernelFuture, building_candidates
from raycompile.errors import RaycompileError
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.report.write_recording import recorder
from raycompile.torch_api.hook import Hook
from raycompile.torch_api.types import ChoiceCaller
from raycompile.tuning import candidates, gpu_lease, tuning_keys
from raycompile.tuning.candidates import Candidate
from raycompile.tuning.decision import Decision, Decisions, decide_here

log = logging.getLogger(__name__)


# Why the choice at hand cannot be timed on an actor, if so.
_obstacle: ContextVar[str | None] = ContextVar("raycompile_obstacle", default="cannot_be_sent")


class Ahead(enum.Enum):
    """How much to start early: only the candidates' builds, or their timing too."""

    BUILDS = enum.auto()
    TUNING = enum.auto()


pretuning: ContextVar[Ahead | None] = ContextVar("raycompile_pretuning", default=None)
"""Set while a GEMM is being lowered alone, only so that its candidates get started."""


class CandidatesStarted(BaseException):
    """Ends such a lowering. It is no Exception, so that Inductor lets it through."""


@dataclass
class ChoiceSet:
    """The candidates of one choice, by their ``hash_key``. The same GEMM in a later layer has the same."""

    members: set[str]

    candidates: dict[str, Candidate]
    """The members that we know how to build and time."""

    obstacle: str | None
    """The reason to count if no tuning actor can time them."""

    key: str = ""
    decision: Decision | None = None


class _ChoiceSets(FeatureState):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)

        self.by_inputs: dict[tuple[str, str], list[ChoiceSet]] = {}
        """By Inductor's name for the operator, and its key for the inputs."""


def _start(
    compilation: Compilation, name: str, choices: Sequence[ChoiceCaller], ahead: Ahead | None
) -> ChoiceSet:
    # Builds for the backward graph must go on after the forward graph's compilation has closed.
    builder = Compilation(compilation.settings) if ahead is Ahead.TUNING else compilation
    requests = {it.hash_key(): candidates.request_of(it) for it in choices}
    started = {key: it and candidates.start(builder, *it, ahead is not None) for key, it in requests.items()}
    choice_set = ChoiceSet(set(started), {key: it for key, it in started.items() if it}, _obstacle.get())
    if ahead is Ahead.BUILDS:
        return choice_set
    if not all(started.values()) or getattr(choices[0], "_benchmark_with_cudagraphs", False):
        return replace(choice_set, obstacle="cannot_be_sent")
    if (lease := gpu_lease.for_gpu(compilation, choices[0].layout.device.index)) is None:
        return replace(choice_set, obstacle="no_tuning_actor")
    choice_set.key = candidates.key(lease.environment_key, in_order := list(choice_set.candidates.values()))
    if choice_set.obstacle is None:
        choice_set.decision = candidates.decide(compilation, lease, name, in_order, ahead is not None)
    return choice_set


def _select(
    original: Callable[..., Any],
    cache: Any,
    name: str,
    choices: Any,
    input_nodes: Any,
    layout: Any,
    input_gen_fns: Any = None,
    *args: object,
    **kwargs: object,
) -> Any:
    """Inductor's entry for one choice. Only its arguments tell whether random inputs will do."""
    is_special = (
        select_algorithm.VERIFY
        or config.multi_kernel_hints
        or config.pipeline_max_autotune_gemm
        or config.profile_bandwidth_with_do_bench_using_profiling
        or kwargs.get("best_config_future")
    )
    needs_real_inputs = input_gen_fns or kwargs.get("is_collective")
    with bound(
        _obstacle, "needs_real_inputs" if needs_real_inputs else "cannot_be_sent" if is_special else None
    ):
        return original(cache, name, choices, input_nodes, layout, input_gen_fns, *args, **kwargs)


def _make_precompile_fn(
    original: Callable[..., Any],
    cache: Any,
    choices: Sequence[ChoiceCaller],
    name: str,
    inputs_key: str,
    *args: object,
    **kwargs: object,
) -> Any:
    """Lowering names the candidates of one choice here, long before the scheduler asks for their timings.

    We start the Triton ones ourselves. Stock starts none on Python 3.11.0 to 3.11.8, loads each module a
    second time, and fails a candidate for time spent in a queue.
    """
    compilation = context.current()
    if compilation is None or compilation.is_serial or compilation.is_timing or not _is_on_gpu(choices):
        return original(cache, choices, name, inputs_key, *args, **kwargs)
    timings_key = str(kwargs.get("benchmark_inputs_key") or inputs_key)
    ahead = pretuning.get()
    choice_sets = (
        [] if ahead else compilation.state(_ChoiceSets).by_inputs.setdefault((name, timings_key), [])
    )
    choice_set = _find(choice_sets, choices)
    if choice_set is None and len(cache.lookup(choices, name, timings_key, benchmark=None)) < len(choices):
        choice_sets.append(choice_set := _start(compilation, name, choices, ahead))
    if ahead:
        raise CandidatesStarted
    ours = choice_set.candidates if choice_set else {}
    others = [choice for choice in choices if choice.hash_key() not in ours]
    return original(cache, others, name, inputs_key, *args, **kwargs)


def _is_on_gpu(choices: Sequence[ChoiceCaller]) -> bool:
    return (
        bool(choices)
        and getattr(choices[0].layout, "device", None) is not None
        and choices[0].layout.device.type == "cuda"
    )


def _find(choice_sets: Sequence[ChoiceSet], choices: Sequence[ChoiceCaller]) -> ChoiceSet | None:
    wanted = {choice.hash_key() for choice in choices}
    return next((choice_set for choice_set in choice_sets if wanted <= choice_set.members), None)


_choice_set: ContextVar[ChoiceSet | None] = ContextVar("raycompile_choice_set", default=None)


def _do_autotuning(
    original: Callable[..., Any],
    cache: Any,
    name: str,
    input_nodes: Any,
    layout: Any,
    input_gen_fns: Any,
    inputs_key: str,
    choices: Sequence[ChoiceCaller],
    *args: object,
    **kwargs: object,
) -> Any:
    """Stock waits here for the candidates that it started, and then times those not marked as failed."""
    compilation = context.current()
    choice_set = (
        _find(compilation.state(_ChoiceSets).by_inputs.get((name, inputs_key), ()), choices)
        if compilation and not compilation.is_timing
        else None
    )
    if compilation and choice_set and choice_set.decision:
        choice_set.decision.promote()
        compilation.do_idle_work(until=choice_set.decision.done)
    if compilation and choice_set and (choice_set.decision is None or choice_set.decision.result() is None):
        _await_builds(compilation, choice_set, choices)
    with building_candidates(), bound(_choice_set, choice_set):
        timings = original(
            cache, name, input_nodes, layout, input_gen_fns, inputs_key, choices, *args, **kwargs
        )
    if compilation and timings and recorder.is_on:
        best = min(timings, key=timings.get)
        shapes = ", ".join("x".join(map(str, node.get_size())) for node in input_nodes)
        activity.note_winner(f"{name}({shapes})", f"{best.name} {best.description}".strip(), timings.values())
    return timings


def _await_builds(compilation: Compilation, choice_set: ChoiceSet, choices: Sequence[ChoiceCaller]) -> None:
    started = []
    for choice in choices:
        if candidate := choice_set.candidates.get(choice.hash_key()):
            if choice_set.decision and candidate.name in choice_set.decision.unsafe:
                choice.mark_failed()
            elif candidate.build:
                started.append((choice, future := KernelFuture(compilation, None, [candidate.build])))
                future.promote()
    for done in activity.each_awaited("builds", concurrent.futures.as_completed(it for _, it in started)):
        if isinstance(error := done.exception(), StopTuning):
            raise error
    for choice, future in started:
        if error := future.exception():
            choice.mark_failed()
            if not isinstance(error, RaycompileError):  # Those have had their warning.
                log.warning(
                    "raycompile: skipping the tuning candidate %s, which does not build: %s", choice, error
                )


def _make_benchmark_fn(
    original: Callable[..., Any], cls: Any, choices: Sequence[ChoiceCaller], *args: object, **kwargs: object
) -> Any:
    """The function that this returns is how Inductor gets all timings that its cache lacks."""
    compilation, choice_set = context.current(), _choice_set.get()
    if compilation is None or compilation.is_serial:
        return original(cls, choices, *args, **kwargs)
    with config.patch(autotune_in_subproc=False):
        stock = original(cls, choices, *args, **kwargs)

    def time_here(wanted: Sequence[ChoiceCaller]) -> dict[Any, float]:
        counters.add("benchmarked_local", len(wanted))
        with gpu_lease.paused(compilation):
            return stock(wanted)  # type: ignore[no-any-return]

    def timings(wanted: Sequence[ChoiceCaller]) -> dict[Any, float]:
        if choice_set is None:
            return time_here(wanted)
        if choice_set.decision is not None and (found := choice_set.decision.result()) is not None:
            by_key = dict(zip(choice_set.candidates, found, strict=True))
            return {choice: by_key[choice.hash_key()] for choice in wanted}
        if choice_set.obstacle is not None:
            counters.add_reason(choice_set.obstacle)
        if kwargs.get("is_collective"):
            compilation.state(
                Decisions
            ).finish()  # Its peers may be waiting for one, and it is about to wait for them.
        if kwargs.get("is_collective") or not choice_set.key:
            return time_here(wanted)

        def measure() -> list[float]:
            measured = time_here(wanted)
            return [measured[choice] for choice in wanted]

        which = [list(choice_set.candidates).index(choice.hash_key()) for choice in wanted]
        key = tuning_keys.key(choice_set.key, which, kwargs.get("hint_override"))
        found = decide_here(compilation, key, wanted[0].layout.device.index, measure)
        return dict(zip(wanted, found.value, strict=True))

    return timings


def _tuning_pool(original: Callable[..., Any]) -> Any:
    """``autotune_in_subproc`` starts stock's pool with a call whose result it drops.

    Later versions really use that pool for CUTLASS candidates, which can ruin a CUDA context.
    """
    compilation = context.current()
    return original() if compilation is None or compilation.is_serial or compilation.is_timing else None


_SELECTOR = "torch._inductor.select_algorithm:AlgorithmSelectorCache."
_CHOICE = ("self", "name", "input_nodes", "layout", "input_gen_fns", "inputs_key", "choices")

HOOKS = [
    Hook(
        _SELECTOR + "__call__", ("self", "name", "choices", "input_nodes", "layout", "input_gen_fns"), _select
    ),
    Hook(_SELECTOR + "make_precompile_fn", ("self", "choices", "name", "inputs_key"), _make_precompile_fn),
    Hook(_SELECTOR + "do_autotuning", _CHOICE, _do_autotuning),
    Hook(_SELECTOR + "make_benchmark_fn", ("cls", "choices"), _make_benchmark_fn),
    Hook("torch._inductor.autotune_process:get_tuning_process_pool", (), _tuning_pool),
]
