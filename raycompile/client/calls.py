"""Questions that a client has sent to the cluster. Every caller can go on without an answer."""

import itertools
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from raycompile.client.connection import ClusterConnection
from raycompile.jobs.protocol import Call, Reply
from raycompile.jobs.questions import (
    LONGEST_CLAIM_S,
    CheckNodes,
    Claim,
    Fetch,
    Measure,
    Publish,
    Put,
    Question,
    Reclaim,
    StoreQuestion,
)
from raycompile.report.counters import counters
from raycompile.report.store_use import store_use
from raycompile.system.clock import AwakeClock

_ANSWER_S = 60.0
_CONNECT_S = 300.0  # Longer than the sum of the sidecar's own deadlines for connecting.
_TUNER_START_S = 240.0
_LONGEST_TRIAL_S = 600.0

# After one question times out, others fail at once for this long, so that each does not wait out its limit.
_PAUSE_S = 300.0

_Answer = TypeVar("_Answer")


class NoAnswerError(Exception):
    """A question failed or timed out."""


class _PendingCall(NamedTuple):
    question: Question[object]
    answer: Future[Any]
    asked_at: float
    is_repeat: bool


def _work_s(question: Question[object]) -> float:
    """Seconds that a healthy coordinator may need to answer this question."""
    if isinstance(question, Claim):
        return LONGEST_CLAIM_S
    if isinstance(question, Measure | CheckNodes):  # A trial that crashes or is lost runs up to three times.
        return _TUNER_START_S + 3 * min(question.timeout_s, _LONGEST_TRIAL_S)
    return 0.0


class Calls:
    """Matches replies to questions, and fails overdue ones with NoAnswerError. Used from one thread."""

    def __init__(self, cluster: ClusterConnection, clock: AwakeClock) -> None:
        self._cluster = cluster
        self._clock = clock
        self._numbers = itertools.count()
        self._pending: dict[int, _PendingCall] = {}
        self._measured_at = self._paused_until = 0.0

    def __bool__(self) -> bool:
        return bool(self._pending)

    def send(self, question: Question[_Answer], answer: Future[_Answer], is_repeat: bool = False) -> None:
        number, now = next(self._numbers), self._clock.now()
        self._pending[number] = _PendingCall(question, answer, now, is_repeat)
        is_for_store = isinstance(question, StoreQuestion)
        if is_for_store or self._cluster.down_because is None:
            self._cluster.open()
        if self._cluster.down_because is not None and not (is_for_store and self._cluster.is_open):
            self._fail(number, self._cluster.down_because)
            return
        is_paused = now < self._paused_until and not is_for_store
        if not is_paused or isinstance(question, Publish | Reclaim):  # Other ranks may wait for these two.
            self._cluster.send(Call(number, question))
        if is_paused:
            self._fail(number, "the coordinator has stopped answering questions")

    def on_reply(self, reply: Reply) -> None:
        if (call := self._pending.pop(reply.number, None)) is None:
            return  # The question has already timed out.
        self._cluster.has_store |= isinstance(call.question, Fetch)
        if isinstance(call.question, Measure):
            self._measured_at = self._clock.now()
        if reply.error:
            call.answer.set_exception(NoAnswerError(reply.error))
            return
        if isinstance(question := call.question, Put) or (
            isinstance(question, Fetch) and reply.answer is not None
        ):
            store_use.note(
                self._cluster.spec, question.store, question.name, is_new=isinstance(question, Put)
            )
        call.answer.set_result(reply.answer)

    def fail_overdue(self) -> None:
        now = self._clock.now()
        for number, (question, _, asked_at, _) in list(self._pending.items()):
            limit_s = _ANSWER_S + _work_s(question) + (_CONNECT_S if self._cluster.status is None else 0)
            # Trials queue for their GPU, so one is not late while others are being answered.
            progress_at = self._measured_at if isinstance(question, Measure) else 0.0
            if now - max(asked_at, self._cluster.up_since, progress_at) > limit_s:
                cause = f"a {type(question).__name__} request got no answer in {limit_s:.0f} s"
                counters.add_reason("no_answer")
                counters.warn_once("no_answer", f"going on without the cluster's answer: {cause}")
                if not isinstance(question, StoreQuestion | Reclaim):  # Reclaim waits for a running trial.
                    self._paused_until = now + _PAUSE_S
                self._fail(number, cause)

    def on_cluster_lost(self, cause: str) -> None:
        """The next sidecar can answer for the store without the cluster."""
        for number, call in list(self._pending.items()):
            if isinstance(call.question, StoreQuestion) and not call.is_repeat:
                del self._pending[number]
                self.send(call.question, call.answer, is_repeat=True)
            else:
                self._fail(number, cause)

    def fail_all(self, cause: str, but_for_the_store: bool = False) -> None:
        for number, call in list(self._pending.items()):
            if not (but_for_the_store and isinstance(call.question, StoreQuestion)):
                self._fail(number, cause)

    def _fail(self, number: int, cause: str) -> None:
        self._pending.pop(number).answer.set_exception(NoAnswerError(cause))
