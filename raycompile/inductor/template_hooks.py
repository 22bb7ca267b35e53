"""Hooks on the choice among the candidates for a GEMM, a convolution or another template."""

import concurrent.futures
import logging
import math
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from torch._inductor import config, select_algorithm
from torch._inductor.autotune_process import ExternKernelGPUBenchmarkRequest, TritonGPUBenchmarkRequest
from torch._inductor.codecache import PyCodeCache

from raycompile.errors import RaycompileError
from raycompile.inductor import bench as benches
from raycompile.inductor import rehearsal, scope, search, triton_builds
from raycompile.inductor.decision import Decision, TimeItHereError, decide_here
from raycompile.inductor.futures import KernelFuture, StopTuning, tuning
from raycompile.inductor.hook import Hook
from raycompile.inductor.scope import holding
from raycompile.inductor.session import Session
from raycompile.inductor.triton_builds import Candidate
from raycompile.jobs.protocol import Priority
from raycompile.jobs.trial import Method, Trial
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.report.recorder import recorder

log = logging.getLogger(__name__)

_SLOW_TILE = 2048

# Why the choice at hand cannot be timed on an actor, if so.
_obstacle: ContextVar[str | None] = ContextVar("raycompile_obstacle", default="cannot_be_sent")


@dataclass(frozen=True)
class _Entrant:
    """One candidate. ATen's have no kernel and nothing to build."""

    name: str
    request: Any
    kernel: Any = None
    candidate: Candidate | None = None

    def identity(self) -> object:
        if self.candidate is not None:  # Its sizes and strides are in its source, or among these arguments.
            return self.candidate.hash, self.request.extra_args
        metas = [*self.request.input_tensor_meta, self.request.output_tensor_meta]
        return self.name, [(meta.dtype, meta.sizes, meta.strides, meta.offset) for meta in metas]


@dataclass
class Contest:
    """The candidates of one choice, by their ``hash_key``. The same GEMM in a later layer has the same."""

    members: set[str]

    entrants: dict[str, _Entrant]
    """Those that we know how to build and time."""

    obstacle: str | None
    key: str = ""
    decision: Decision | None = None


def _priority(choice: Any) -> Priority:
    """ptxas takes many times longer when each thread holds a large part of the accumulator."""
    if rehearsal.is_rehearsing.get():
        return Priority.SPECULATIVE
    tile = re.findall(r"\bBLOCK_[MN]=(\d+)", choice.description)
    return (
        Priority.SLOW if math.prod(map(int, tile)) >= _SLOW_TILE * choice.bmreq.num_warps else Priority.NEEDED
    )


def _enter(session: Session, choice: Any) -> _Entrant | None:
    # A subgraph's request cannot even be looked at.
    if not isinstance(choice, (select_algorithm.ExternKernelCaller, select_algorithm.TritonTemplateCaller)):
        return None
    request = choice.bmreq
    if type(request) is ExternKernelGPUBenchmarkRequest and request.output_tensor_meta:
        return _Entrant(choice.hash_key(), request)
    if type(request) is not TritonGPUBenchmarkRequest:
        return None
    try:
        module = PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
        kernel = getattr(module, request.kernel_name)
        if not triton_builds.can_send(session, kernel):
            return None
        (only_config,) = kernel.configs or [result.config for result in kernel.compile_results]
        with tuning():
            candidate = triton_builds.start(session, kernel, only_config, _priority(choice))
    except Exception:  # Inductor meets it again.
        log.debug("cannot make a job of %s", choice, exc_info=True)
        return None
    return _Entrant(choice.description, request, kernel, candidate)


def _start(session: Session, name: str, choices: Sequence[Any]) -> Contest:
    # Builds for the backward graph must go on after the forward's session has closed.
    builder = Session(session.settings) if (is_early := rehearsal.is_rehearsing.get()) else session
    entrants = {choice.hash_key(): entrant for choice in choices if (entrant := _enter(builder, choice))}
    contest = Contest({choice.hash_key() for choice in choices}, entrants, _obstacle.get())
    if len(entrants) < len(contest.members) or getattr(choices[0], "_benchmark_with_cudagraphs", False):
        return replace(contest, obstacle="cannot_be_sent")
    if (bench := session.bench(choices[0].layout.device.index)) is None:
        return replace(contest, obstacle="no_tuning_actor")
    contest.key = benches.key(bench.scope, "template", [entrant.identity() for entrant in entrants.values()])
    if contest.obstacle is None:
        builds = [entrant.candidate.build for entrant in entrants.values() if entrant.candidate]
        decision = Decision(
            session, bench, contest.key, name, lambda it: _time_all(it, list(entrants.values()))
        )
        decision.is_speculative = is_early
        contest.decision = bench.decisions.get(contest.key) or decision.start(filter(None, builds))
    return contest


def _time_all(decision: Decision, entrants: Sequence[_Entrant]) -> list[float]:
    """Each is timed as soon as it is built."""
    trials = {}
    places = {entrant.candidate and entrant.candidate.build: index for index, entrant in enumerate(entrants)}
    ready = [
        index for index, entrant in enumerate(entrants) if not (entrant.candidate and entrant.candidate.build)
    ]

    def start(index: int) -> None:
        entrant, trial = entrants[index], Trial(Method.REQUEST)
        if entrant.candidate is not None:
            source, function = search.source_of(entrant.kernel), entrant.kernel.fn.__name__
            trial = replace(trial, source=source, function=function, entry=entrant.candidate.entry)
        trials[index] = decision.start_trial(trial, entrant.request)

    for index in ready:
        start(index)
    for build in concurrent.futures.as_completed(filter(None, places)):
        if decision.is_built(build):  # type: ignore[arg-type]
            start(places[build])  # type: ignore[index]
    timings = [math.inf] * len(entrants)
    for index, trial in trials.items():
        timings[index] = decision.timing(trial, entrants[index].name).ms
    # ATen failing, or every kernel being refused, says more of that GPU than of the candidates.
    failed = [entrants[index] for index in trials if math.isinf(timings[index])]
    kernels = [entrants[index] for index in trials if entrants[index].candidate]
    refused = [entrant for entrant in failed if entrant.candidate and entrant.name not in decision.unsafe]
    if any(entrant.candidate is None for entrant in failed) or 0 < len(kernels) == len(refused):
        if len(decision.unsafe) == len(trials):
            decision.unsafe.clear()
        raise TimeItHereError("tuning_actor_failed", "its candidates do not run on the tuning actor")
    return timings


def _select(
    original: Callable[..., Any],
    cache: Any,
    name: str,
    choices: Any,
    input_nodes: Any,
    layout: Any,
    input_gen_fns: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Only here is it known whether random inputs will do."""
    is_special = (
        select_algorithm.VERIFY
        or config.multi_kernel_hints
        or config.pipeline_max_autotune_gemm
        or config.profile_bandwidth_with_do_bench_using_profiling
        or kwargs.get("best_config_future")
    )
    needs_real_inputs = input_gen_fns or kwargs.get("is_collective")
    with holding(
        _obstacle, "needs_real_inputs" if needs_real_inputs else "cannot_be_sent" if is_special else None
    ):
        return original(cache, name, choices, input_nodes, layout, input_gen_fns, *args, **kwargs)


def _make_precompile_fn(
    original: Callable[..., Any],
    cache: Any,
    choices: Sequence[Any],
    name: str,
    inputs_key: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Lowering names the candidates of one choice here, long before the scheduler asks for their timings.

    We start the Triton ones ourselves. Stock starts none on Python 3.11.0 to 3.11.8, loads each module a
    second time, and fails a candidate for time spent in a queue.
    """
    session = scope.current()
    if session is None or session.is_serial or session.holds_gpu or not _is_on_gpu(choices):
        return original(cache, choices, name, inputs_key, *args, **kwargs)
    timings_key = kwargs.get("benchmark_inputs_key") or inputs_key
    contests = [] if rehearsal.is_rehearsing.get() else session.contests.setdefault((name, timings_key), [])
    contest = _find(contests, choices)
    if contest is None and len(cache.lookup(choices, name, timings_key, benchmark=None)) < len(choices):
        contests.append(contest := _start(session, name, choices))
    if rehearsal.is_rehearsing.get():
        raise rehearsal.RehearsalOver
    entrants = contest.entrants if contest else {}
    others = [choice for choice in choices if choice.hash_key() not in entrants]
    return original(cache, others, name, inputs_key, *args, **kwargs)


def _is_on_gpu(choices: Sequence[Any]) -> bool:
    return (
        bool(choices)
        and getattr(choices[0].layout, "device", None) is not None
        and choices[0].layout.device.type == "cuda"
    )


def _find(contests: Sequence[Contest], choices: Sequence[Any]) -> Contest | None:
    wanted = {choice.hash_key() for choice in choices}
    return next((contest for contest in contests if wanted <= contest.members), None)


_contest: ContextVar[Contest | None] = ContextVar("raycompile_contest", default=None)


def _do_autotuning(
    original: Callable[..., Any],
    cache: Any,
    name: str,
    input_nodes: Any,
    layout: Any,
    input_gen_fns: Any,
    inputs_key: str,
    choices: Sequence[Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stock waits here for the candidates that it started, and then times those not marked as failed."""
    session = scope.current()
    contest = (
        _find(session.contests.get((name, inputs_key), ()), choices)
        if session and not session.holds_gpu
        else None
    )
    if session and contest and contest.decision:
        contest.decision.hurry()
        rehearsal.use_the_wait(session, contest.decision.done)
    if session and contest and (contest.decision is None or contest.decision.result() is None):
        _await_builds(session, contest, choices)
    with tuning(), holding(_contest, contest):
        timings = original(
            cache, name, input_nodes, layout, input_gen_fns, inputs_key, choices, *args, **kwargs
        )
    if session and timings and recorder.is_on:
        best = min(timings, key=timings.get)
        shapes = ", ".join("x".join(map(str, node.get_size())) for node in input_nodes)
        activity.note_winner(f"{name}({shapes})", f"{best.name} {best.description}".strip(), timings.values())
    return timings


def _await_builds(session: Session, contest: Contest, choices: Sequence[Any]) -> None:
    started = []
    for choice in choices:
        if entrant := contest.entrants.get(choice.hash_key()):
            if contest.decision and entrant.name in contest.decision.unsafe:
                choice.mark_failed()
            elif entrant.candidate and entrant.candidate.build:
                started.append((choice, future := KernelFuture(session, None, [entrant.candidate.build])))
                future.hurry()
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
    original: Callable[..., Any], cls: Any, choices: Sequence[Any], *args: Any, **kwargs: Any
) -> Any:
    """The function that this returns is how Inductor gets all timings that its cache lacks."""
    session, contest = scope.current(), _contest.get()
    if session is None or session.is_serial:
        return original(cls, choices, *args, **kwargs)
    with config.patch(autotune_in_subproc=False):
        stock = original(cls, choices, *args, **kwargs)

    def time_here(wanted: Sequence[Any]) -> dict[Any, float]:
        counters.add("benchmarked_local", len(wanted))
        with session.gpu_held():
            return stock(wanted)  # type: ignore[no-any-return]

    def timings(wanted: Sequence[Any]) -> dict[Any, float]:
        if contest is None:
            return time_here(wanted)
        if contest.decision is not None and (found := contest.decision.result()) is not None:
            by_key = dict(zip(contest.entrants, found, strict=True))
            return {choice: by_key[choice.hash_key()] for choice in wanted}
        if contest.obstacle is not None:
            counters.add_reason(contest.obstacle)
        if kwargs.get("is_collective"):
            session.finish_decisions()  # Its peers may be waiting for one, and it is about to wait for them.
        if kwargs.get("is_collective") or not contest.key:
            return time_here(wanted)

        def measure() -> list[float]:
            measured = time_here(wanted)
            return [measured[choice] for choice in wanted]

        which = [list(contest.entrants).index(choice.hash_key()) for choice in wanted]
        key = benches.key(contest.key, which, kwargs.get("hint_override"))
        found = decide_here(session, key, wanted[0].layout.device.index, measure)
        return dict(zip(wanted, found.value, strict=True))

    return timings


def _tuning_pool(original: Callable[..., Any]) -> Any:
    """``autotune_in_subproc`` starts stock's pool with a call whose result it drops.

    Later versions really use that pool for CUTLASS candidates, which can ruin a CUDA context.
    """
    session = scope.current()
    return original() if session is None or session.is_serial or session.holds_gpu else None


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
