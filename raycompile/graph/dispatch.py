"""Sees the requests of one call of the backend through, side by side.

This process does whichever is next: start the kernels and timings that actors report, do a stage
that no actor can or will take, or load code whose kernels are built.
"""

import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from torch._dynamo.convert_frame import compile_lock

from raycompile.compilation import context
from raycompile.compilation.compilation import Compilation
from raycompile.compilation.errors import tuning_may_stop
from raycompile.graph import idle_setup, placement
from raycompile.graph.call_context import CallContext
from raycompile.graph.compiled import CompiledPiece
from raycompile.graph.piece import Piece, Stage
from raycompile.graph.remote.early_jobs import EarlyJobs
from raycompile.graph.remote.sent_job import SentJob
from raycompile.graph.request import Request
from raycompile.report import activity
from raycompile.torch_api.types import Boxed
from raycompile.tuning import early_gemms

log = logging.getLogger(__name__)

_LONGEST_SLEEP_S = 0.5

_before_backward: "weakref.WeakSet[Dispatch]" = weakref.WeakSet()
"""Those whose forward code is in use, and that have backward code yet to load."""


class Dispatch:
    def __init__(self, call: CallContext, may_send: bool, early_jobs: EarlyJobs) -> None:
        self._call, self._may_send, self._early_jobs = call, may_send, early_jobs
        self._pieces: dict[Hashable, Piece] = {}
        self._news = threading.Event()
        self._guesses: Iterator[Callable[[], None]] = iter(())

        # A backward graph's job outlasts the backend's call, and that call's compilation with it.
        self._sender = Compilation(call.compilation.settings).for_one_graph()
        weakref.finalize(self, self._sender.builds.cancel_all).atexit = False

    def start(self, requests: Mapping[Hashable, Request]) -> list[Piece]:
        """Look each up, and send it if no cache has it. One with a known key goes on, and all others end."""
        for key in self._pieces.keys() - requests.keys():
            self._pieces.pop(key).cancel()
        sent = (
            placement.stages_to_send(self._call.compilation, [*requests.values()]) if self._may_send else ()
        )
        new = sorted(requests.keys() - self._pieces.keys(), key=lambda it: -requests[it].estimated_s)
        for key in new:
            self._pieces[key] = Piece(
                self._call, requests[key], self._sender, sent, self._news.set, self._early_jobs
            )
        self._guesses = early_gemms.for_linear_layers(requests[key].graph for key in new)
        return [self._pieces[key] for key in requests]

    @contextlib.contextmanager
    def lending_the_gpu(self) -> Iterator[None]:
        """Tuning actors may borrow it within the block, at whose end all that is still open is cancelled."""
        with self._sender.kept_open(), context.entered(self._sender):
            yield

    @tuning_may_stop()
    def work(self, stages: Sequence[Stage], waits: bool) -> bool:
        """Returns whether the stages are done. That is always so if it ``waits`` for the cluster."""
        while True:
            self._news.clear()
            for piece in self._pieces.values():
                piece.follow()
            self._early_jobs.cancel()  # The pieces have by now taken all that they can use.
            if all(stage.is_done for stage in stages):
                return True
            if (stage := self._next_stage(stages, waits)) is not None:
                stage.piece.finish(stage)
            elif not waits:
                return False
            elif start_backward_kernels():
                continue
            elif self._is_all_being_traced() and (guess := next(self._guesses, None)) is not None:
                guess()
            elif not idle_setup.do_next(self._queued_s()):
                self.hurry(stages)
                with activity.waiting("graph actors"):
                    self._news.wait(_LONGEST_SLEEP_S)

    def result(self, piece: Piece) -> CompiledPiece:
        """Call this once the piece's forward stage is done."""
        assert piece.entry is not None
        self._guesses = iter(())
        self._leave_for_later()
        backward = functools.partial(self._await_backward, piece) if piece.entry.compiled_bw else None
        return CompiledPiece(piece.entry, piece.prepared.aot_config, piece.forward.code, backward)

    def follow_meanwhile(self) -> None:
        """From outside the backend's call. An error is met again at the first ``backward()``."""
        self._news.clear()
        try:
            with self._call.restored():
                for piece in self._pieces.values():
                    piece.follow()
        except Exception:
            log.debug("cannot start a backward graph's kernels ahead", exc_info=True)

    def cancel(self) -> None:
        _before_backward.discard(self)
        for piece in self._pieces.values():
            piece.cancel()
        self._sender.builds.cancel_all()

    @property
    def has_news(self) -> bool:
        """Whether ``work`` has anything new to look at."""
        return self._news.is_set()

    @property
    def is_running(self) -> bool:
        return any(job.is_started for job in self._open_jobs())

    def hurry(self, stages: Sequence[Stage]) -> None:
        """Move the kernels of code that has come to the front, and take a job back if that is sooner."""
        for stage in self._open_stages():
            if stage.job is not None and stage.code is not None:
                stage.job.promote()
        jobs, awaited = self._open_jobs(), self._on_the_way_to(stages)
        running = sum(job.is_started for job in jobs)
        queued = [it for it in awaited if it.job in jobs and not it.job.is_started]
        # Only the smallest is awaited, since the client gives back each awaited job that no actor starts.
        if queued and placement.takes_a_job_back(running, len(jobs) - running):
            smallest = min(queued, key=lambda it: (it.name != "trace", it.estimated_s)).job
            assert smallest is not None
            smallest.promote()

    def _next_stage(self, stages: Sequence[Stage], waits: bool) -> Stage | None:
        """Tracing comes first, since it gives actors more to do. A backward graph waits until needed."""
        possible = [it for it in self._on_the_way_to(stages) if it.piece.can_finish(it)]
        if here := [it for it in possible if it.job is None]:
            return max(here, key=lambda it: (it.name == "trace", it.piece.has_slow_kernels, it.estimated_s))
        arrived = [it for it in self._open_stages() if it.job is not None and it.piece.can_finish(it)]
        for stage in (*possible, *arrived):
            if stage.job is not None and stage.job.has_its_kernels:
                return stage
        # Loading waits for kernels, and meanwhile those of other graphs could not be started.
        return possible[0] if possible and waits and not self._open_jobs() else None

    def _await_backward(self, piece: Piece) -> Boxed:
        """Autograd's thread calls this, at the first ``backward()``."""
        if not piece.backward.is_done:
            _before_backward.discard(self)
            compilation = self._call.compilation
            name = f"backward graph {self._call.compile_id or ''}".strip()
            with (
                compile_lock,
                self._call.restored(),
                activity.compiling(name, compilation.settings),
                compilation.kept_open(),
            ):
                self.work([piece.backward], waits=True)
                self._leave_for_later()
        return piece.backward.code  # type: ignore[no-any-return]

    def _leave_for_later(self) -> None:
        if any(stage.job is not None for stage in self._open_stages()):
            _before_backward.add(self)

    def _is_all_being_traced(self) -> bool:
        """If so, no actor has named a kernel yet."""
        return all(stage.name == "trace" for stage in self._open_stages())

    def _on_the_way_to(self, stages: Sequence[Stage]) -> list[Stage]:
        """The open stages, less the backward graphs that are not among ``stages``."""
        return [it for it in self._open_stages() if it.name != "backward" or it in stages]

    def _open_stages(self) -> list[Stage]:
        return [stage for piece in self._pieces.values() for stage in piece.open_stages]

    def _open_jobs(self) -> list[SentJob]:
        return [it.job for it in self._open_stages() if it.job is not None and it.job.result is None]

    def _queued_s(self) -> float:
        return max((it.piece.estimated_s for it in self._open_stages()), default=0.0)


def start_backward_kernels() -> bool:
    """For earlier graphs, whose actors have gone on meanwhile. Returns whether any had news."""
    if not (_before_backward and compile_lock.acquire(blocking=False)):
        return False
    try:
        with_news = [it for it in _before_backward if it.has_news]
        for dispatch in with_news:
            dispatch.follow_meanwhile()
        return bool(with_news)
    finally:
        compile_lock.release()


activity.after_each_compile.append(start_backward_kernels)  # A kernel's first launch counts as one too.
