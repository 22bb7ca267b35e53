"""One winner for each tuning decision, and one client at work on it. It has no Ray and no clock in it."""

from collections import OrderedDict
from typing import NamedTuple

MAX_KEPT = 100_000

STALE_S = 15.0
"""An owner that has asked for nothing in this time may be parked or frozen, and is not waited for."""

KEEP_UNSOUND_S = 300.0
"""Ranks of one job must still agree on a result that is unfit to keep."""


class _Result(NamedTuple):
    value: str
    expires_at: float


class Decisions:
    def __init__(self) -> None:
        self._results: OrderedDict[str, _Result] = OrderedDict()
        self._owners: dict[str, str] = {}
        self._active_at: dict[str, float] = {}

    def heard_from(self, client: str, now: float) -> None:
        self._active_at[client] = now

    def drop_client(self, client: str) -> None:
        self._active_at.pop(client, None)
        self._owners = {key: owner for key, owner in self._owners.items() if owner != client}

    def result(self, key: str, now: float) -> str | None:
        if (result := self._results.get(key)) is None or result.expires_at < now:
            return None
        self._results.move_to_end(key)
        return result.value

    def claim(self, key: str, client: str, now: float) -> bool:
        """Whether this client is now the one to decide."""
        if key in self._owners and now - self._active_at[self._owners[key]] < STALE_S:
            return False
        self._owners[key] = client
        self.heard_from(client, now)
        return True

    def publish(self, key: str, client: str, value: str | None, is_sound: bool, now: float) -> str | None:
        """Returns the result that stands: the first. Without a value, this only gives up the claim."""
        if self._owners.get(key) == client or value is not None:
            self._owners.pop(key, None)
        if value is not None and self.result(key, now) is None:
            self._results[key] = _Result(value, float("inf") if is_sound else now + KEEP_UNSOUND_S)
            if len(self._results) > MAX_KEPT:
                self._results.popitem(last=False)
        return self.result(key, now)
