"""One request on its way: looked up, traced, and its forward and backward code generated.

Each of those three stages is a job for a graph actor, or else work for this process. ``dispatch.py`` decides
what this process does next.
"""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch._dynamo.utils import preserve_rng_state
from torch._guards import TracingContext, tracing
from torch._inductor import memory
from torch._inductor.output_code import CompiledFxGraphConstants

from raycompile.compilation.compilation import Compilation
from raycompile.graph import aten, placement
from raycompile.graph.aten import AtenGraph, Corrections, CudaGraphs
from raycompile.graph.caching import entries, keys, store_hooks
from raycompile.graph.caching.fingerprint import NoKeyError
from raycompile.graph.call_context import CallContext
from raycompile.graph.placement import ALL_STAGES, CompileHereError, StageName
from raycompile.graph.remote.early_jobs import EarlyJobs
from raycompile.graph.remote.graph_jobs import GraphJobs
from raycompile.graph.remote.results import CodeResult, PackedGraph, TraceResult
from raycompile.graph.remote.sent_job import SentJob
from raycompile.graph.remote.snapshot import Reader
from raycompile.graph.request import Request
from raycompile.graph.tracing import Traced, trace
from raycompile.jobs.job import Job
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.torch_api.types import AutogradEntry

log = logging.getLogger(__name__)

# A piece's later stages would meet the same.
_LASTING_REASONS = (
    "graph_actor_differs",
    "no_matching_node",
    "no_cluster",
    "worker_timed_out",
    "worker_crashed",
)

_SHARES_OF_TIME = {"trace": 0.3, "forward": 0.3, "backward": 0.4}


@dataclass(eq=False)
class Stage:
    name: StageName
    piece: "Piece"

    job: SentJob | None = None
    """None if this process is to do the stage."""

    is_done: bool = False

    code: Any = None
    """Inductor's result. Until the stage is done, it is not ready to be called."""

    key: str | None = None
    """For the code in Inductor's cache."""

    @property
    def estimated_s(self) -> float:
        return self.piece.estimated_s * _SHARES_OF_TIME[self.name]


class Piece:
    """Call its methods in the state that the backend was called in."""

    def __init__(
        self,
        call: CallContext,
        request: Request,
        sender: Compilation,
        stages_to_send: Sequence[StageName],
        wake: Callable[[], None],
        early_jobs: EarlyJobs,
    ) -> None:
        """Jobs and their kernels are builds of ``sender``."""
        self._call, self._sender, self._wake, self._early_jobs = call, sender, wake, early_jobs
        self._context = call.new_tracing_context()
        self._cuda_graphs = CudaGraphs.new()
        self.estimated_s, self.has_slow_kernels = request.estimated_s, request.has_slow_kernels
        with tracing(self._context):
            self.prepared = entries.prepare(request.graph, request.inputs)
        self._request = request._replace(inputs=self.prepared.fake_inputs)

        self.entry: AutogradEntry | None = None
        """AOTAutograd's metadata, once the request is traced."""

        self.tracing, self.forward, self.backward = (Stage(it, self) for it in ALL_STAGES)
        self._traced: Traced[AtenGraph] | Traced[PackedGraph] | None = None
        self._key: str | None = None
        self._jobs: GraphJobs | None = None
        self._to_send = stages_to_send
        self._further_uses = 0
        self._counted: set[str] = set()

        self._corrections: Corrections | None = None
        """None until the forward graph's code is known."""

        self._start()

    @property
    def open_stages(self) -> list[Stage]:
        """Those that have begun, or could, and are not done."""
        stages = (self.forward, self.backward) if self.tracing.is_done else (self.tracing,)
        return [stage for stage in stages if not stage.is_done]

    @property
    def is_traced_here(self) -> bool:
        """Whether this process is to trace it, although actors may then generate its code."""
        return self._jobs is not None and not self.tracing.is_done and self.tracing.job is None

    def can_finish(self, stage: Stage) -> bool:
        """Whether ``finish`` would wait for no graph actor."""
        has_input = stage is not self.backward or self.forward.is_done
        return has_input and (stage.job is None or stage.code is not None)

    def follow(self) -> None:
        """Take in what actors have reported, and send the jobs that follow from it."""
        for stage in (self.tracing, self.forward, self.backward):
            if (job := stage.job) is None or stage.is_done:
                continue
            try:
                # A backward graph that was sent for other strides than the forward's gets no kernel built.
                job.follow(starts_kernels=stage is not self.backward or self._corrections is not None)
                if job.result is not None and stage.code is None:
                    self._on_result(stage, job.result)
            except CompileHereError as error:
                self._keep_here(stage, error)

    def finish(self, stage: Stage) -> None:
        """Do the stage in this process, or load the code that has come for it."""
        if stage is self.tracing:
            with activity.step(f"tracing {self._request.name}"):
                self._on_traced(self._trace_here())
            return
        if stage.job is not None:
            try:
                self._load(stage, stage.job)
            except OSError as error:
                self._keep_here(stage, CompileHereError("graph_did_not_load", str(error)))
        if stage.job is None:
            stage.code = self._generate_here(stage)
        self._on_code(stage)

    def count_further_uses(self, count: int) -> None:
        """Call this as the piece is linked. Each of them has saved what its stages took, or will take."""
        self._further_uses = count
        for made in (self.entry, *(it.code for it in (self.forward, self.backward) if it.is_done)):
            counters.add_avoided(count * store_hooks.cost_s(made), is_graph=True)

    def cancel(self) -> None:
        for stage in self.open_stages:
            if stage.job is not None:
                stage.job.cancel()

    # Looking up and tracing.

    def _start(self) -> None:
        request, why_here = self._request, None
        try:
            if self._to_send:
                placement.check_request(self._call.compilation, request)
                self._jobs = GraphJobs(self._call.compilation, request, self.prepared, self._call.state)
        except CompileHereError as error:
            why_here = error
        try:
            self._look_up()
        except NoKeyError as error:
            log.debug("%s is traced each time: %s", request.name, error)
            if error.reason in ("graph_traces_user_code", "graph_key_unknown"):
                self._count(error.reason)
        if self.tracing.is_done:
            return
        if why_here is not None:
            self._keep_here(self.tracing, why_here)
        elif "trace" in self._to_send and self._key is not None and not placement.is_traced_here(request):
            assert self._jobs is not None
            try:
                self._send(self.tracing, self._jobs.to_trace(request.graph, self._key, self._call.fake_mode))
            except CompileHereError as error:  # Its ATen graphs may still be sent.
                log.debug("%s is traced in this process: %s", request.name, error)

    def _look_up(self) -> None:
        with tracing(self._context):
            with self._jobs.digests.noted() if self._jobs else nullcontext():
                self._key = entries.autograds_key(self._request.graph, self.prepared)
            if (found := entries.look_up(self._key, self.prepared)) is None:
                return
            self.entry, codes = found
            for stage, code in zip((self.forward, self.backward), codes, strict=False):
                stage.code = code
                self._make_callable(stage)
        self.tracing.is_done = self.forward.is_done = self.backward.is_done = True

    def _trace_here(self) -> Traced[AtenGraph]:
        return trace(self._request.graph, self._request.inputs, self._context)

    def _on_traced(self, traced: Traced[AtenGraph] | Traced[PackedGraph]) -> None:
        self._traced, self.entry = traced, traced.entry
        self.tracing.is_done, self.backward.is_done = True, traced.backward is None
        for stage in self.open_stages:
            self._send_for_code(stage)

    # Generating code.

    def _graph_for(self, stage: Stage) -> AtenGraph | PackedGraph:
        assert self._traced is not None
        graph = self._traced.forward if stage is self.forward else self._traced.backward
        assert graph is not None
        return graph

    def _corrections_for(self, stage: Stage) -> Corrections:
        return (stage is self.backward and self._corrections) or Corrections()

    def _send_for_code(self, stage: Stage) -> None:
        """A graph that was traced here is first looked up in Inductor's cache."""
        if self._jobs is None or stage.name not in self._to_send or stage.is_done:
            return
        graph, corrections = self._graph_for(stage), self._corrections_for(stage)
        stage.key = None
        try:
            if isinstance(graph, AtenGraph):
                if not graph.needs_code:
                    return
                placement.check_for_generating(self._call.compilation, graph.module)
                corrected = graph.corrected(corrections, self._call.fake_mode)
                with corrected.compiling(self._context):
                    with self._jobs.digests.noted():
                        stage.key = corrected.key()
                    if stage.key is None or keys.latest_obstacle() is not None:
                        raise CompileHereError("graph_cannot_be_sent", "Inductor has no key for it")
                    if entries.has_code(stage.key, corrected):
                        return
                graph = self._jobs.pack(graph, stage.key, self._context)
            if graph.digest is not None:
                self._send(stage, job := self._jobs.to_generate(stage.name, graph, corrections))  # type: ignore[arg-type]
                stage.key = stage.key or self._jobs.code_key(job)
        except CompileHereError as error:
            self._keep_here(stage, error)

    def _send(self, stage: Stage, job: Job) -> None:
        assert self._jobs is not None
        if (sent := self._early_jobs.take(job)) is not None:
            sent.hand_over(self._sender, job, stage.estimated_s, self._wake)
        stage.job = sent or SentJob(self._sender, job, stage.estimated_s, self._jobs.to_own_gpu, self._wake)

    def _on_result(self, stage: Stage, result: TraceResult | CodeResult) -> None:
        assert self._jobs is not None
        if stage is self.backward and self._corrections is None:
            return
        with tracing(self._context):
            if not entries.hold(result.guards, self.prepared):
                raise CompileHereError("graph_did_not_load", "its guards do not fit the inputs")
        if isinstance(result, TraceResult):
            self._on_traced(replace(result.traced, entry=self._jobs.entry_from(result.traced.entry)))
        else:
            stage.code = self._jobs.code_from(result.code)
            if stage is self.forward:
                self._on_forward_strides()

    def _on_forward_strides(self) -> None:
        """The backward graph was sent on a guess of what the forward graph saves. It may have to go again."""
        assert self._traced is not None
        before, self._corrections = (
            self._corrections,
            aten.corrections_for(self._traced.saved, self.forward.code),
        )
        if self._corrections != (before or Corrections()) and not self.backward.is_done:
            log.debug("the backward graph of %s gets %s", self._request.name, self._corrections)
            if self.backward.job is not None:
                self.backward.job.cancel()
                self.backward.job = self.backward.code = None
                self._send_for_code(self.backward)
        self._wake()

    def _load(self, stage: Stage, job: SentJob) -> None:
        assert isinstance(job.result, CodeResult)
        assert stage.key is not None
        with tracing(self._context), activity.step(f"loading {job.job.name}"):
            entries.load_code(self._call.compilation, stage.key, stage.code, job.is_trusted)
            self._make_callable(stage)
        counters.add("graphs_ahead", stage is self.backward)
        if job.result.memory_estimate is not None:
            with activity.step(f"{stage.name} {self._request.name}"):
                memory.signpost_event(*job.result.memory_estimate)

    def _make_callable(self, stage: Stage) -> None:
        """This sets up CUDA graphs, or the checks of its inputs' alignment."""
        options = {**self._cuda_graphs._asdict(), "is_backward": stage is self.backward}
        if self._call.region_name:
            stage.code.compile_region_name = self._call.region_name
        stage.code.post_compile(self.prepared.fake_inputs, CompiledFxGraphConstants(), options)

    def _generate_here(self, stage: Stage) -> Any:
        graph = self._graph_for(stage)
        if isinstance(graph, AtenGraph):
            return self._generate(stage, graph, self._context)
        assert self._jobs is not None
        (reader := Reader(graph.snapshot, self._jobs.to_own_gpu)).setting()
        unpacked = reader.snapshot()
        assert isinstance(unpacked.graph, AtenGraph)
        code = self._generate(stage, unpacked.graph, own := TracingContext(reader.fake_mode))
        with tracing(own):
            guards = entries.guards_on(unpacked.inputs)
        with tracing(self._context):
            if not entries.hold(guards, self.prepared):
                raise AssertionError(f"the guards of {self._request.name} do not fit its own inputs")
        return code

    def _generate(self, stage: Stage, graph: AtenGraph, context: TracingContext) -> Any:
        graph = graph.corrected(self._corrections_for(stage), context.fake_mode)
        with graph.compiling(context), preserve_rng_state(), activity.step(self._request.name):
            return graph.generate(self._cuda_graphs, self._call.region_name)

    def _on_code(self, stage: Stage) -> None:
        stage.is_done = True
        counters.add_avoided(self._further_uses * store_hooks.cost_s(stage.code), is_graph=True)
        if stage is self.forward:
            self._on_forward_strides()
        if self.open_stages:
            return
        if self._key is not None:
            codes = [it.code for it in (self.forward, self.backward) if it.code is not None]
            with tracing(self._context):
                entries.save(self._key, self.entry, codes, self.prepared)
        self._traced = None

    def _keep_here(self, stage: Stage, why: CompileHereError) -> None:
        log.debug("%s of %s stays in this process: %s", stage.name, self._request.name, why)
        if stage.job is not None:
            stage.job.cancel()
        stage.job = stage.code = None
        self._count(why.reason)
        if why.reason in _LASTING_REASONS:
            self._to_send = ()

    def _count(self, reason: str) -> None:
        """Once for a piece, however many of its stages it concerns."""
        if reason not in self._counted:
            self._counted.add(reason)
            counters.add_reason(reason)
