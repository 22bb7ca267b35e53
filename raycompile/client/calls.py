"""A client's questions to the coordinator. Their askers can all do without an answer."""

import itertools
from concurrent.futures import Future
from typing import Any, NamedTuple

from raycompile.client.connection import ClusterConnection
from raycompile.jobs.protocol import Call, Reply
from raycompile.jobs.questions import (
    LONGEST_CLAIM_S,
    CheckNodes,
    Claim,
    Fetch,
    Measure,
    Publish,
    Question,
    Reclaim,
    StoreQuestion,
)
from raycompile.report.counters import counters
from raycompile.system.clock import AwakeClock

_ANSWER_S = 60.0
_CONNECT_S = 300.0  # More than all of a sidecar's own deadlines.
_TUNER_START_S = 240.0
_LONGEST_TRIAL_S = 600.0

# After one unanswered question, the next ones fail at once for this long. Or each would wait in its turn.
_PAUSE_S = 300.0


class NoAnswerError(Exception):
    pass


class _Open(NamedTuple):
    question: Question[object]
    answer: Future[Any]
    asked_at: float


def _work_s(question: Question[object]) -> float:
    """How long a sound coordinator may take over it."""
    if isinstance(question, Claim):
        return LONGEST_CLAIM_S
    if isinstance(question, Measure | CheckNodes):  # A trial that crashes or is lost runs up to three times.
        return _TUNER_START_S + 3 * min(question.timeout_s, _LONGEST_TRIAL_S)
    return 0.0


class Calls:
    """Used from the client's thread. Every question gets its answer or a NoAnswerError, within a limit."""

    def __init__(self, remote: ClusterConnection, clock: AwakeClock) -> None:
        self._remote = remote
        self._clock = clock
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._measured_at = self._paused_until = 0.0

    def __bool__(self) -> bool:
        return bool(self._open)

    def send(self, question: Question[object], answer: Future[Any]) -> None:
        self._open[number := next(self._numbers)] = _Open(question, answer, now := self._clock.now())
        self._remote.open()
        if self._remote.down_because is not None:
            self._fail(number, self._remote.down_because)
            return
        is_paused = now < self._paused_until and not isinstance(question, StoreQuestion)
        if not is_paused or isinstance(question, Publish | Reclaim):  # Other ranks may wait for these two.
            self._remote.send(Call(number, question))
        if is_paused:
            self._fail(number, "the coordinator has stopped answering questions")

    def on_reply(self, reply: Reply) -> None:
        if (call := self._open.pop(reply.number, None)) is None:
            return  # It came too late.
        self._remote.has_store |= isinstance(call.question, Fetch)
        if isinstance(call.question, Measure):
            self._measured_at = self._clock.now()
        if reply.error:
            call.answer.set_exception(NoAnswerError(reply.error))
        else:
            call.answer.set_result(reply.answer)

    def fail_overdue(self) -> None:
        now = self._clock.now()
        for number, (question, _, asked_at) in list(self._open.items()):
            limit_s = _ANSWER_S + _work_s(question) + (_CONNECT_S if self._remote.status is None else 0)
            # Trials queue for their GPU, so one is not late while others are being answered.
            progress_at = self._measured_at if isinstance(question, Measure) else 0.0
            if now - max(asked_at, self._remote.up_since, progress_at) > limit_s:
                cause = f"a {type(question).__name__} request got no answer in {limit_s:.0f} s"
                counters.add_reason("no_answer")
                counters.warn_once("no_answer", f"going on without the cluster's answer: {cause}")
                if not isinstance(question, StoreQuestion | Reclaim):  # Reclaim waits for a running trial.
                    self._paused_until = now + _PAUSE_S
                self._fail(number, cause)

    def fail_all(self, cause: str) -> None:
        for number in list(self._open):
            self._fail(number, cause)

    def _fail(self, number: int, cause: str) -> None:
        self._open.pop(number).answer.set_exception(NoAnswerError(cause))
