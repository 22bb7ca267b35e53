"""Graph jobs that are sent on a guess, while Dynamo is still tracing the graph that they may be for.

Nothing is loaded here. A piece takes a job over only if it would send one with the same key, so a wrong guess
cannot change the program. Its jobs hold their actors until they end, even once they are cancelled.
"""

import logging
from collections import deque
from typing import NamedTuple

from torch._guards import tracing

from raycompile.compilation.compilation import Compilation
from raycompile.graph import placement
from raycompile.graph.aten import Corrections
from raycompile.graph.caching import entries
from raycompile.graph.call_context import CallContext
from raycompile.graph.remote.graph_jobs import GraphJobs
from raycompile.graph.remote.results import TraceResult
from raycompile.graph.remote.sent_job import SentJob
from raycompile.graph.request import Request
from raycompile.jobs.job import Job

log = logging.getLogger(__name__)


class _Guess(NamedTuple):
    compilation: Compilation
    jobs: GraphJobs

    estimated_s: float
    """For each of its three stages."""


class EarlyJobs:
    """Those of one frame. Call its methods on Dynamo's thread."""

    def __init__(self) -> None:
        self._sent: dict[str, SentJob] = {}
        self._traced: deque[tuple[_Guess, str]] = deque()

    def send(self, call: CallContext, request: Request) -> None:
        """Have it traced. Raises if no actor could do that."""
        placement.check_request(call.compilation, request)
        with tracing(call.new_tracing_context()):
            prepared = entries.prepare(request.graph, request.inputs)
            jobs = GraphJobs(call.compilation, request, prepared, call.state)
            with jobs.digests.noted():
                key = entries.autograds_key(request.graph, prepared)
        if entries.is_on_this_machine(key):
            return
        guess = _Guess(call.compilation, jobs, request.estimated_s / 3)
        sent = self._send(guess, job := jobs.to_trace(request.graph, key, call.fake_mode))
        sent.build.add_done_callback(lambda _: self._traced.append((guess, job.key)))

    @property
    def has_news(self) -> bool:
        return bool(self._traced)

    def follow(self) -> None:
        """Have code generated for what actors have traced."""
        while self._traced:
            guess, key = self._traced.popleft()
            if key in self._sent and isinstance(result := self._sent[key].peek(), TraceResult):
                forward, backward = result.traced.forward, result.traced.backward
                if forward.digest is not None:
                    self._send(guess, guess.jobs.to_generate("forward", forward, Corrections()))
                if backward is not None and backward.digest is not None:
                    self._send(guess, guess.jobs.to_generate("backward", backward, Corrections()))

    def take(self, job: Job) -> SentJob | None:
        """Not one that has failed: the cluster may be back by now."""
        if (sent := self._sent.get(job.key)) is None or (sent.build.done() and sent.build.exception()):
            return None
        log.debug("%s was sent while Dynamo traced", job.name)
        return self._sent.pop(job.key)

    def cancel(self) -> None:
        """Those that no piece has taken."""
        while self._sent:
            (sent := self._sent.popitem()[1]).cancel()
            log.debug("%s was sent in vain", sent.job.name)

    def _send(self, guess: _Guess, job: Job) -> SentJob:
        if job.key not in self._sent:
            self._sent[job.key] = SentJob(
                guess.compilation,
                job,
                guess.estimated_s,
                guess.jobs.to_own_gpu,
                wake=lambda: None,
                is_guess=True,
            )
        return self._sent[job.key]
