"""A command's connection to the cluster. It goes through a sidecar, since Ray's calls can hang or exit."""

import queue
import time
from dataclasses import replace
from typing import TypeVar, cast

from raycompile.client.sidecar_process import SidecarProcess
from raycompile.errors import ClusterUnavailableError
from raycompile.jobs.protocol import Call, ClusterSpec, Lost, Notice, Reply
from raycompile.jobs.questions import Question

_ANSWER_S = 120.0

_Answer = TypeVar("_Answer")


class CommandConnection:
    """Asks the cluster one question at a time, and waits for each answer."""

    def __init__(self, cluster: ClusterSpec, may_start: bool) -> None:
        """``may_start`` allows a private instance to be started for it, however few cores there are."""
        self._notices: queue.SimpleQueue[list[Notice]] = queue.SimpleQueue()
        self._number = 0
        self._lost: Lost | None = None
        self._sidecar: SidecarProcess | None = None
        try:
            self._sidecar = SidecarProcess(
                replace(cluster, insists=True),
                lambda _sidecar, notices: self._notices.put(notices),
                may_start,
            )
        except OSError as error:
            self._lost = Lost(f"the sidecar process did not start: {error}")

    def ask(self, question: Question[_Answer], work_s: float = 0.0) -> _Answer:
        self._number += 1
        if self._sidecar is not None:
            self._sidecar.send(Call(self._number, question))
        deadline = time.monotonic() + _ANSWER_S + work_s
        while self._lost is None:
            try:
                notices = self._notices.get(timeout=max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                notices = [Lost(f"it has not answered for {_ANSWER_S + work_s:.0f} s")]
            for notice in notices:
                if isinstance(notice, Lost):
                    self._lost = notice
                elif isinstance(notice, Reply) and notice.number == self._number:
                    if notice.error:
                        raise ClusterUnavailableError(notice.error)
                    return cast(_Answer, notice.answer)
        raise ClusterUnavailableError(self._lost.cause)

    def close(self) -> None:
        if self._sidecar is not None:
            self._sidecar.close()
            self._sidecar.wait_closed()
