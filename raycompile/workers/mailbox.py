"""What passes between a running job and its askers: the parts that it reports, and their answers."""

import threading


class Mailbox:
    """For one run of one job. Safe from any thread."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._parts: list[bytes] = []
        self._answers: dict[str, bytes] = {}
        self._is_closed = False

    def put_part(self, part: bytes) -> None:
        with self._changed:
            self._parts.append(part)
            self._changed.notify_all()

    def take_parts(self, timeout_s: float) -> tuple[bytes, ...]:
        """Those since the last call. It returns as soon as there is one, or the job has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._parts or self._is_closed, timeout_s)
            parts, self._parts = tuple(self._parts), []
        return parts

    def put_answer(self, name: str, value: bytes) -> None:
        with self._changed:
            self._answers.setdefault(name, value)
            self._changed.notify_all()

    def await_answer(self, name: str, timeout_s: float) -> bytes:
        with self._changed:
            if not self._changed.wait_for(
                lambda: name in self._answers, min(timeout_s, threading.TIMEOUT_MAX)
            ):
                raise TimeoutError("no asker has answered")
            return self._answers[name]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
