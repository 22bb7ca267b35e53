"""A clock for deadlines on other processes."""

import time

_LONGEST_STEP_S = 1.0


class AwakeClock:
    """Counts only the seconds in which this process was running. Read it at least once a second.

    A process that was suspended, or starved of the interpreter lock, has not read its messages.
    By the wall clock it would then take every peer for dead.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def now(self) -> float:
        read_at = time.monotonic()
        self._seconds += min(read_at - self._read_at, _LONGEST_STEP_S)
        self._read_at = read_at
        return self._seconds
