"""A client's questions to the coordinator. Their askers can all do without an answer."""

import itertools
from concurrent.futures import Future
from typing import Any

from raycompile.client.remote import Remote
from raycompile.jobs.protocol import Call, Question, Reply


class NoAnswerError(Exception):
    pass


class Calls:
    """Used from the client's thread."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._numbers = itertools.count()
        self._open: dict[int, Future[Any]] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def send(self, question: Question, answer: Future[Any]) -> None:
        self._remote.open()
        if self._remote.down_because is not None:
            answer.set_exception(NoAnswerError(self._remote.down_because))
        else:
            self._open[number := next(self._numbers)] = answer
            self._remote.send(Call(number, question))

    def on_reply(self, reply: Reply) -> None:
        answer = self._open.pop(reply.number)
        if reply.error:
            answer.set_exception(NoAnswerError(reply.error))
        else:
            answer.set_result(reply.answer)

    def fail_all(self, cause: str) -> None:
        while self._open:
            self._open.popitem()[1].set_exception(NoAnswerError(cause))
