"""Lets one client make each tuning decision, and gives the others its result. It uses no Ray or clock."""

from collections import OrderedDict
from typing import NamedTuple

STALE_S = 15.0
"""A claim can be taken over once its owner has been silent for this long: it may be idle or frozen."""

KEEP_S = 300.0
"""How long a result is kept, so that ranks agree even on one that is not written to the store."""


class _Result(NamedTuple):
    value: str
    expires_at: float


class Claims:
    """The owner of each open tuning decision, and the results of recent ones."""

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
        while self._results and next(iter(self._results.values())).expires_at < now:
            self._results.popitem(last=False)
        return self._results[key].value if key in self._results else None

    def claim(self, key: str, client: str, now: float) -> bool:
        """Whether this client is now the one to decide."""
        if key in self._owners and now - self._active_at[self._owners[key]] < STALE_S:
            return False
        self._owners[key] = client
        self.heard_from(client, now)
        return True

    def publish(self, key: str, client: str, value: str | None, now: float) -> str | None:
        """Returns the result that stands: the first. Without a value, this only gives up the claim."""
        if self._owners.get(key) == client or value is not None:
            self._owners.pop(key, None)
        if value is not None and self.result(key, now) is None:
            self._results[key] = _Result(value, now + KEEP_S)
        return self.result(key, now)
