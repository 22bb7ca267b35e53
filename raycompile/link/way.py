"""A graph's way from Dynamo to a function: cut, trace, check, generate and link."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from raycompile.cut import plan as planning
from raycompile.cut import split
from raycompile.cut.flow import LeaveWholeError, storages_of
from raycompile.cut.plan import Plan
from raycompile.errors import RaycompileError
from raycompile.graph import placement
from raycompile.graph.caching import entries
from raycompile.graph.call_context import CallContext
from raycompile.graph.dispatch import Dispatch
from raycompile.graph.piece import Piece, Stage
from raycompile.graph.placement import CompileHereError
from raycompile.graph.remote.early_jobs import EarlyJobs
from raycompile.graph.request import Request
from raycompile.link import checks, ddp_parts
from raycompile.link.linker import link
from raycompile.link.wiring import Wiring
from raycompile.report.counters import counters
from raycompile.torch_api.traits import plain_tensors, times_candidates
from raycompile.torch_api.types import Compiled

log = logging.getLogger(__name__)

AsStock = Callable[[GraphModule, Sequence[object], Callable[[], None]], Compiled]
"""Calls ``compile_fx`` for a graph and its inputs. It calls the third argument if no cache has the graph."""


class Route(NamedTuple):
    """What the way in has settled for a graph."""

    as_stock: AsStock

    may_cut: bool
    may_send: bool
    early_jobs: EarlyJobs

    ddp_bucket_bytes: int = 0

    split_for_ddp: Callable[[], Compiled] | None = None
    """Under DDP: compiles the graph in Dynamo's own parts, one for each bucket of gradients."""


class GraphCompile:
    """Call ``advance`` in the state that the backend was called in, until it returns the function."""

    def __init__(
        self, call: CallContext, request: Request, route: Route, awaits_backward: bool = False
    ) -> None:
        self._call, self.request, self._route = call, request, route
        self.dispatch = Dispatch(call, route.may_send, route.early_jobs)
        self._plan: Plan | None = None
        self._why_whole: LeaveWholeError | None = None
        self._why_here: CompileHereError | None = None
        self._pieces: list[Piece] = []
        self._is_part_for_ddp = ddp_parts.is_being_compiled()

        # As in stock, a backward graph with dynamic sizes is compiled at once, since it may add guards.
        is_dynamic = any(isinstance(it, torch.SymInt) for it in request.inputs)
        is_eager = torch._functorch.config.force_non_lazy_backward_lowering
        # Tuning is over before the graph first runs, since it borrows the GPU.
        self._awaits_backward = awaits_backward or is_dynamic or is_eager or times_candidates()

        try:
            if route.may_cut:
                settings = call.compilation.settings
                self._follow(planning.make(request.graph, request.inputs, settings, route.ddp_bucket_bytes))
                return
        except Exception as error:
            self._leave_whole(error)
        self._send_whole()

    @property
    def _stages(self) -> list[Stage]:
        """Those that the function cannot be made without."""
        both = ((it.tracing, it.forward, it.backward) for it in self._pieces)
        return [stage for it in both for stage in it[: 3 if self._awaits_backward else 2]]

    @property
    def is_all_with_actors(self) -> bool:
        """Whether there is something to wait for, and nothing yet that only this process can do."""
        unfinished = [stage for piece in self._pieces for stage in piece.open_stages]
        return bool(unfinished) and all(stage.job is not None for stage in unfinished)

    @property
    def is_traced_here(self) -> bool:
        return any(piece.is_traced_here for piece in self._pieces)

    @property
    def why_not_sent(self) -> str | None:
        """For a whole graph. It is counted only once no cache turns out to have the graph."""
        return None if self._why_here is None else self._why_here.reason

    @property
    def is_split_by_dynamo(self) -> bool:
        """Whether it is a DDP model's graph that Dynamo is to split, or one of its parts."""
        return self._is_part_for_ddp or (self._plan is None and self._route.split_for_ddp is not None)

    def forget_real_inputs(self) -> None:
        """For a compile that outlasts the backend's call, and must not keep that call's batch in memory."""
        fakes = entries.prepare(self.request.graph, self.request.inputs).fake_inputs
        self.request = self.request._replace(inputs=fakes)
        if self._plan is not None:
            self._plan.flow.inputs.update(zip(self._plan.flow.inputs, fakes, strict=True))

    def started_over(self) -> "GraphCompile":
        self.dispatch.cancel()
        return GraphCompile(self._call, self.request, self._route, self._awaits_backward)

    def hurry(self) -> None:
        """For a caller that does its own waiting."""
        self.dispatch.hurry(self._stages)

    def finish(self) -> Compiled:
        try:
            with self.dispatch.lending_the_gpu() if times_candidates() else contextlib.nullcontext():
                compiled = self.advance(waits=True)
        except BaseException:
            self.dispatch.cancel()
            raise
        assert compiled is not None
        return compiled

    def advance(self, waits: bool) -> Compiled | None:
        """Unless it ``waits``, it returns None as soon as only the cluster has work left."""
        if self._plan is not None:
            try:
                return self._in_pieces(waits)
            except Exception as error:
                self._leave_whole(error)
            self._send_whole()
        # An error of the user's own is raised from here, as stock raises it. Dynamo may also start over.
        if (compiled := self._whole(waits)) is not None and self._why_whole is not None:
            log.debug("compiled a graph whole: %s", self._why_whole)
            counters.add_whole_graph(reason := self._why_whole.reason)
            if reason == "piece_failed":
                counters.add_reason(reason)
                counters.warn_once(reason, f"compiled a graph whole, because {self._why_whole}")
        return compiled

    def _in_pieces(self, waits: bool) -> Compiled | None:
        while True:
            assert self._plan is not None
            if not self.dispatch.work([it.tracing for it in self._pieces], waits):
                return None
            wiring = Wiring(self._plan, [self._pieces[number].entry for number in self._plan.pieces])
            if not (cuts := checks.unsafe_cuts(wiring)):
                break
            self._follow(self._plan.without(cuts))
        if not self.dispatch.work(self._stages, waits):
            return None
        compiled = [self.dispatch.result(piece) for piece in self._pieces]
        linked = link(self._plan, wiring, [compiled[number] for number in self._plan.pieces])
        for number, piece in enumerate(self._pieces):
            piece.count_further_uses(self._plan.pieces.count(number) - 1)
        counters.add("pieces_compiled", len(compiled))
        counters.add("pieces_reused", len(self._plan.segments) - len(compiled))
        return linked

    def _whole(self, waits: bool) -> Compiled | None:
        if self._pieces:
            try:
                with ddp_parts.unseen_by_dynamo() if self._is_part_for_ddp else contextlib.nullcontext():
                    return self._as_one_piece(self._pieces[0], waits)
            except Exception as error:
                _raise_if_final(error)
                log.debug("compiling %s as stock does", self.request.name, exc_info=True)
                self._why_here = error if isinstance(error, CompileHereError) else None
                self._pieces = self.dispatch.start({})
        if self._route.split_for_ddp is not None and waits:
            self._why_whole = None  # Each part is counted.
            return self._route.split_for_ddp()
        if (why := self._why_here) is not None:
            log.debug("compiling %s in this process: %s", self.request.name, why)
        return self._route.as_stock(self.request.graph, self.request.inputs, _counting_once(why))

    def _as_one_piece(self, piece: Piece, waits: bool) -> Compiled | None:
        if not self.dispatch.work([piece.tracing], waits):
            return None
        self._check_traced(piece)
        if not self.dispatch.work(self._stages, waits):
            return None
        if self._is_part_for_ddp:
            ddp_parts.check_strides(self.request, piece)
        return self.dispatch.result(piece).as_function()

    def _follow(self, plan: Plan) -> None:
        """Start on the pieces of this plan. Those of the last one that it has too go on."""
        self._plan, requests = plan, dict[Hashable, Request]()
        for number, key, segment in zip(plan.pieces, plan.keys, plan.segments, strict=True):
            if key not in requests:
                name = f"{self.request.name}, piece {number + 1} (used {plan.keys.count(key)}x)"
                requests[key] = split.request(name, plan.flow, segment, self._call.fake_mode)
        self._pieces = self.dispatch.start(requests)

    def _leave_whole(self, error: Exception) -> None:
        _raise_if_final(error)
        if not isinstance(error, LeaveWholeError):
            log.debug("cannot compile a piece", exc_info=True)
            first_line = str(error).strip().partition("\n")[0]
            error = LeaveWholeError(
                "piece_failed", f"a piece failed with {type(error).__name__}: {first_line}"
            )
        self._plan, self._why_whole, self._pieces = None, error.with_traceback(None), self.dispatch.start({})

    def _send_whole(self) -> None:
        """A whole graph that no actor can have a part in is stock's to compile."""
        compilation, request = self._call.compilation, self.request
        self._route.early_jobs.cancel()
        if (
            not self._route.may_send
            or self._route.split_for_ddp
            or not placement.stages_to_send(compilation, [request])
        ):
            return
        try:
            placement.check_request(compilation, request)
            placement.check_form(request)
        except CompileHereError as error:
            self._why_here = error
        else:
            self._pieces = self.dispatch.start({"whole": request})

    def _check_traced(self, piece: Piece) -> None:
        """A write to inputs that share memory needs guards, which only ``compile_fx`` can give Dynamo."""
        assert piece.entry is not None
        if (meta := piece.entry.runtime_metadata).tokens or meta.num_backward_tokens:
            raise CompileHereError("graph_cannot_be_sent", "it has an operator with an effect")
        tensors = [part for it in piece.prepared.fake_inputs for part in plain_tensors(it)]
        writes = any(it.mutates_data or it.mutates_metadata for it in meta.input_info)
        if writes and len(storages_of(tensors)) < len(tensors):
            raise CompileHereError("graph_cannot_be_sent", "it writes to an input, and some overlap")


def _counting_once(why: CompileHereError | None) -> Callable[[], None]:
    """AOTAutograd keeps this function for good, so it must hold nothing of the graph's inputs."""
    reasons = [] if why is None else [why.reason]
    return lambda: counters.add_reason(reasons.pop()) if reasons else None


def _raise_if_final(error: Exception) -> None:
    if isinstance(getattr(error, "inner_exception", error), (RestartAnalysis, RaycompileError)):
        raise error
