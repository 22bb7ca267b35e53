"""Answers a graph actor's questions with the decisions that this process would make for a graph of its own.

Each starts on a tuning actor as it is asked. What no tuning actor times is timed here, once it is awaited.
"""

import abc
import copy
import logging
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.utils import preserve_rng_state
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.virtualized import V

from raycompile.compilation import context, untrusted_timings
from raycompile.compilation.compilation import Compilation, FeatureState
from raycompile.compilation.errors import StopTuning
from raycompile.compilation.futures import KernelFuture, PromotableFuture, building_candidates
from raycompile.kernels import triton_hooks
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.tuning import candidates, fusions, gpu_lease, padding, tuning_keys
from raycompile.tuning.candidates import Candidate
from raycompile.tuning.decision import Decision, decide_here
from raycompile.tuning.questions import Choice, Fusion, Option, Padding, Question, SubgraphRequest
from raycompile.tuning.sharing import Result

log = logging.getLogger(__name__)

Localize = Callable[[str], str]
"""Writes the index of this process's GPU into source that an actor has generated."""


class Timing(abc.ABC):
    """One question on its way to an answer. It is used on the compiling thread."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation, self._gpu = compilation, torch.device("cuda", torch.cuda.current_device())
        self._decision: Decision | None = None
        self._builds: list[KernelFuture] = []
        """Those that a timing in this process would wait for."""
        self._result: Result | None = None

    @property
    def work(self) -> Sequence[PromotableFuture]:
        """``poll`` may have more to say once one of these is done."""
        return [*filter(None, [self._decision]), *self._builds]

    def poll(self, is_awaited: bool) -> Result | None:
        """The answer, if it needs no more waiting for the cluster."""
        if self._result is not None:
            return self._result
        if (decision := self._decision) is not None:
            if is_awaited:
                decision.promote()
            if not decision.done():
                return None
            if (value := Future.result(decision)) is not None:
                self._settle(Result(value, decision.is_trusted))
                return self._result
        for build in self._builds if is_awaited else ():
            build.promote()
        if is_awaited and all(build.done() for build in self._builds):
            uses = untrusted_timings.uses()
            with (
                context.entered(self._compilation),
                building_candidates(),
                preserve_rng_state(),
                torch._C._DisableAutocast(),
            ):
                value, is_trusted = self._decide_here()
            self._settle(Result(value, is_trusted and uses == untrusted_timings.uses()))
        return self._result

    def _settle(self, result: Result) -> None:
        self._result = result

    @property
    def _environment(self) -> str:
        return tuning_keys.timing_environment(self._gpu.index)

    @abc.abstractmethod
    def _decide_here(self) -> Result: ...


class _PaddingTiming(Timing):
    def __init__(self, compilation: Compilation, question: Padding) -> None:
        super().__init__(compilation)
        self._matmul = question.matmul

    def _decide_here(self) -> Result:
        key = tuning_keys.key(self._environment, "padding", self._matmul)
        return decide_here(self._compilation, key, self._gpu.index, lambda: padding.measure(self._matmul))


class _FusionTiming(Timing):
    def __init__(self, compilation: Compilation, question: Fusion, localize: Localize) -> None:
        super().__init__(compilation)
        self._module, self._spills = PyCodeCache.load(localize(question.source)), question.spills_allowed
        self._decision = fusions.try_to_start(compilation, self._module, self._spills)
        if self._decision is None:
            with building_candidates():
                self._builds = [triton_hooks.submit_kernel(compilation, self._module.triton_)]

    def _decide_here(self) -> Result:
        """Our hook on Inductor's timer shares the result."""
        graph = SimpleNamespace(device_type="cuda", get_current_device_or_throw=lambda: self._gpu)
        with V.set_graph_handler(graph):
            ms, _path = TritonScheduling.benchmark_codegened_module(None, self._module, self._spills)
        return Result(ms, is_trusted=True)


class _ChoiceTiming(Timing):
    def __init__(self, compilation: Compilation, question: Choice, localize: Localize) -> None:
        super().__init__(compilation)
        self._question, self._localize = question, localize
        self._subgraphs: dict[str, Callable[..., object]] = {}
        self._candidates = [self._start(option) for option in question.options]
        self._builds = [
            KernelFuture(compilation, None, [it.build] if it.build else []) for it in self._candidates
        ]
        if question.given:
            counters.add_reason("needs_real_inputs")
        elif any(isinstance(it.request, SubgraphRequest) for it in question.options):
            counters.add_reason("cannot_be_sent")
        elif (lease := gpu_lease.for_gpu(compilation, self._gpu.index)) is None:
            counters.add_reason("no_tuning_actor")
        else:
            self._decision = candidates.decide(compilation, lease, question.operator, self._candidates)

    def _start(self, option: Option) -> Candidate:
        request = copy.deepcopy(option.request)
        for meta in (*request.input_tensor_meta, request.output_tensor_meta):
            meta.device = self._gpu if meta.device.type == "cuda" else meta.device
        if option.source and not isinstance(request, SubgraphRequest):
            request.module_cache_key, request.module_path = PyCodeCache.write(self._localize(option.source))
        if (candidate := candidates.start(self._compilation, option.name, request)) is None:
            raise LookupError(f"the candidate {option.name} cannot be sent")
        return candidate

    def _settle(self, result: Result) -> None:
        super()._settle(result)
        best = self._candidates[result.value.index(min(result.value))]
        shapes = ", ".join("x".join(map(str, it.sizes)) for it in best.request.input_tensor_meta)
        activity.note_winner(f"{self._question.operator}({shapes})", best.name, result.value)

    def _decide_here(self) -> Result:
        """Subgraphs load first. That waits for their kernels' searches, which a timing here holds up."""
        for option in self._question.options:
            if isinstance(option.request, SubgraphRequest):
                self._subgraphs[option.name] = self._load(option.source, option.request).call
        key = tuning_keys.key(candidates.key(self._environment, self._candidates), "in the asker")
        return decide_here(self._compilation, key, self._gpu.index, self._time_all)

    def _load(self, source: str, request: SubgraphRequest) -> Any:
        kernels = {key: (name, self._localize(it)) for key, (name, it) in request.kernel_sources.items()}
        how: dict[str, Any] = {"kernel_sources": kernels} if kernels else {}
        return PyCodeCache.load_by_key_path(*PyCodeCache.write(self._localize(source)), **how)

    def _time_all(self) -> list[float]:
        counters.add("benchmarked_local", len(self._candidates))
        with torch.no_grad():
            timings = list(map(self._time, self._question.options, self._candidates, self._builds))
        if all(map(math.isinf, timings)):
            raise LookupError(f"no candidate for {self._question.operator} runs")
        return timings

    def _time(self, option: Option, candidate: Candidate, build: KernelFuture) -> float:
        """Only a Triton kernel may fail. Any other error leaves the graph to Inductor, in this process."""
        from triton.runtime.errors import OutOfResources

        if isinstance(error := build.exception(), StopTuning):
            raise error
        if error or (self._decision and candidate.name in self._decision.unsafe):
            return math.inf
        request, given = candidate.request, self._question.given
        inputs = [
            given[meta.name].to(meta.device) if meta.name in given else meta.to_tensor()
            for meta in request.input_tensor_meta
        ]
        if isinstance(request, SubgraphRequest):
            call = self._subgraphs[option.name]
            return float(benchmarker.benchmark(lambda: call([*request.sizes, *inputs]), device=self._gpu))
        try:
            return float(request.benchmark(*inputs, out=request.output_tensor_meta.to_tensor()))
        except (RuntimeError, OutOfResources) as failure:
            if candidate.kernel is None or isinstance(failure, torch.OutOfMemoryError):
                raise
            log.debug("%s does not run: %s", candidate.name, failure)
            return math.inf


class _Timings(FeatureState):
    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)
        self.by_name: dict[str, Timing] = {}


def start(compilation: Compilation, name: str, question: Question, localize: Localize) -> Timing:
    """``name`` is a digest of the question, so the pieces of a graph share one timing."""
    if name not in (timings := compilation.state(_Timings).by_name):
        with context.entered(compilation):
            timings[name] = _start(compilation, question, localize)
    return timings[name]


def _start(compilation: Compilation, question: Question, localize: Localize) -> Timing:
    if isinstance(question, Choice):
        return _ChoiceTiming(compilation, question, localize)
    if isinstance(question, Fusion):
        return _FusionTiming(compilation, question, localize)
    return _PaddingTiming(compilation, question)
