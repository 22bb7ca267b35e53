"""The entries of the store that this process has read or written."""

import os
import threading
from typing import NamedTuple

from raycompile.jobs.protocol import ClusterSpec
from raycompile.jobs.store_spec import Name, StoreSpec


class Use(NamedTuple):
    cluster: ClusterSpec
    store: StoreSpec
    name: Name


class StoreUse:
    """Safe from any thread."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._is_new: dict[Use, bool] = {}
        self._unlisted: list[Use] = []
        self.untrusted_results = 0
        """How many tuning results were unfit to keep."""

    def note(self, cluster: ClusterSpec, store: StoreSpec, name: Name, is_new: bool) -> None:
        if not store.may_write:
            return
        with self._lock:
            if (use := Use(cluster, store, name)) not in self._is_new and store.job:
                self._unlisted.append(use)
            self._is_new[use] = is_new or self._is_new.get(use, False)

    def so_far(self) -> dict[Use, bool]:
        """Each with whether this process has written it."""
        with self._lock:
            return dict(self._is_new)

    def take_unlisted(self) -> list[Use]:
        """Those of jobs with an id, since the last call."""
        with self._lock:
            taken, self._unlisted = self._unlisted, []
        return taken


store_use = StoreUse()
os.register_at_fork(after_in_child=store_use.reset)
