"""A client's questions to the coordinator. Their askers can all do without an answer."""

import itertools
from concurrent.futures import Future
from typing import Any

from raycompile.client.remote import Remote
from raycompile.jobs.protocol import Call, Fetch, Question, Reply


class NoAnswerError(Exception):
    pass


class Calls:
    """Used from the client's thread."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._numbers = itertools.count()
        self._open: dict[int, tuple[Question, Future[Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._open)

    def send(self, question: Question, answer: Future[Any]) -> None:
        self._remote.open()
        if self._remote.down_because is not None:
            answer.set_exception(NoAnswerError(self._remote.down_because))
        else:
            self._open[number := next(self._numbers)] = question, answer
            self._remote.send(Call(number, question))

    def on_reply(self, reply: Reply) -> None:
        question, answer = self._open.pop(reply.number)
        self._remote.has_store |= isinstance(question, Fetch)
        if reply.error:
            answer.set_exception(NoAnswerError(reply.error))
        else:
            answer.set_result(reply.answer)

    def fail_all(self, cause: str) -> None:
        while self._open:
            _, (_, answer) = self._open.popitem()
            answer.set_exception(NoAnswerError(cause))
