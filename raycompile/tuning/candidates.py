"""The candidates for a GEMM, a convolution or another template: their builds, and the decision among them."""

import concurrent.futures
import functools
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch._inductor import config, select_algorithm
from torch._inductor.autotune_process import ExternKernelGPUBenchmarkRequest, TritonGPUBenchmarkRequest
from torch._inductor.codecache import PyCodeCache

from raycompile.client.ticket import Build
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.futures import building_candidates
from raycompile.jobs.protocol import Priority
from raycompile.jobs.trial import Method, Trial
from raycompile.kernels import triton_builds
from raycompile.kernels.triton_builds import Binary
from raycompile.torch_api.types import ChoiceCaller
from raycompile.tuning import config_search, tuning_keys
from raycompile.tuning.decision import Decision, Decisions, TimeItHereError
from raycompile.tuning.gpu_lease import GpuLease

log = logging.getLogger(__name__)

_SLOW_TILE = 2048

_LAUNCH_WEIGHT = 2.0
"""Without CUDA graphs, a call of ATen counts as taking at least this many times as long as its launch.

A small GEMM's step waits for the host, and cuBLAS is slower to launch than a template. Stock's own timings of
such calls come out about this long, so both pick alike.
"""


@dataclass(frozen=True)
class Candidate:
    """ATen's have no kernel and nothing to build."""

    name: str
    request: Any
    kernel: Any = None
    binary: Binary | None = None

    @property
    def build(self) -> Build | None:
        return self.binary.build if self.binary else None

    def identity(self) -> object:
        if self.binary is not None:  # Its sizes and strides are in its source, or among these arguments.
            return self.binary.hash, self.request.extra_args
        metas = [*self.request.input_tensor_meta, self.request.output_tensor_meta]
        return self.name, [(meta.dtype, meta.sizes, meta.strides, meta.offset) for meta in metas]


def request_of(choice: ChoiceCaller) -> tuple[str, Any] | None:
    """Its name, and Inductor's request to time it. None unless it is ATen's or Triton's, on a GPU."""
    # A subgraph's request cannot even be looked at.
    if not isinstance(choice, (select_algorithm.ExternKernelCaller, select_algorithm.TritonTemplateCaller)):
        return None
    request = choice.bmreq
    if type(request) is ExternKernelGPUBenchmarkRequest and request.output_tensor_meta:
        return choice.hash_key(), request
    return (choice.description, request) if type(request) is TritonGPUBenchmarkRequest else None


def _priority(description: str, request: Any) -> Priority:
    """ptxas takes many times longer when each thread holds a large part of the accumulator."""
    tile = math.prod(map(int, re.findall(r"\bBLOCK_[MN]=(\d+)", description)))
    return Priority.SLOW if tile >= _SLOW_TILE * request.num_warps else Priority.NEEDED


def start(compilation: Compilation, name: str, request: Any, is_early: bool = False) -> Candidate | None:
    """Starts its build. None if that cannot be sent."""
    if type(request) is not TritonGPUBenchmarkRequest:
        return Candidate(name, request)
    try:
        module = PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path)
        kernel = getattr(module, request.kernel_name)
        if not triton_builds.can_send(compilation, kernel):
            return None
        (only_config,) = kernel.configs or [result.config for result in kernel.compile_results]
        priority = Priority.SPECULATIVE if is_early else _priority(name, request)
        with building_candidates():
            binary = triton_builds.start(compilation, kernel, only_config, priority)
    except Exception:  # Inductor repeats this step, and raises the error itself.
        log.debug("cannot make a job of %s", name, exc_info=True)
        return None
    return Candidate(name, request, kernel, binary)


def _launch_weight() -> float:
    return 0.0 if config.triton.cudagraphs else _LAUNCH_WEIGHT


def key(environment: str, candidates: Sequence[Candidate]) -> str:
    identities = [candidate.identity() for candidate in candidates]
    return tuning_keys.key(environment, "template", identities, _launch_weight())


def decide(
    compilation: Compilation,
    lease: GpuLease,
    name: str,
    candidates: Sequence[Candidate],
    is_early: bool = False,
) -> Decision:
    """It resolves to the time of each candidate."""
    if (shared := key(lease.environment_key, candidates)) in (known := compilation.state(Decisions).by_key):
        return known[shared]
    time_all = functools.partial(_time_all, candidates, _launch_weight())
    decision = Decision(compilation, lease, shared, name, time_all)
    decision.is_speculative = is_early
    return decision.start(filter(None, (candidate.build for candidate in candidates)))


def _time_all(candidates: Sequence[Candidate], launch_weight: float, decision: Decision) -> list[float]:
    """Each candidate is timed as soon as it is built. One that fails takes infinitely long."""
    trials = {}
    index_of_build = {it.build: index for index, it in enumerate(candidates) if it.build}
    ready = [index for index, it in enumerate(candidates) if not it.build]

    def start_trial(index: int) -> None:
        candidate, trial = candidates[index], Trial(Method.REQUEST)
        if candidate.binary is not None:
            source, function = config_search.source_of(candidate.kernel), candidate.kernel.fn.__name__
            trial = replace(trial, source=source, function=function, entry=candidate.binary.entry)
        trials[index] = decision.start_trial(trial, candidate.request)

    for index in ready:
        start_trial(index)
    for build in concurrent.futures.as_completed(index_of_build):
        if decision.is_built(build):  # type: ignore[arg-type]
            start_trial(index_of_build[build])  # type: ignore[index]
    timings = [math.inf] * len(candidates)
    for index, trial in trials.items():
        timing = decision.timing(trial, candidates[index].name)
        timings[index] = max(timing.ms, launch_weight * timing.launch_ms)
    # ATen failing, or every kernel being refused, says more of that GPU than of the candidates.
    failed = [candidates[index] for index in trials if math.isinf(timings[index])]
    kernels = [candidates[index] for index in trials if candidates[index].binary]
    refused = [
        candidate for candidate in failed if candidate.binary and candidate.name not in decision.unsafe
    ]
    if any(candidate.binary is None for candidate in failed) or 0 < len(kernels) == len(refused):
        if len(decision.unsafe) == len(trials):
            decision.unsafe.clear()
        raise TimeItHereError("tuning_actor_failed", "its candidates do not run on the tuning actor")
    return timings
