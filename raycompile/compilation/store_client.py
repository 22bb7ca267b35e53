"""A compilation's reads and writes of the store. A store that is off, slow or broken only gives misses."""

import concurrent.futures
import contextlib
from collections.abc import Iterable
from typing import TypeVar

from torch.compiler import config

from raycompile.client import registry
from raycompile.client.calls import NoAnswerError
from raycompile.jobs.questions import Fetch, Prefetch, Put, Question
from raycompile.jobs.store_spec import EntryKind, StoreSpec
from raycompile.report import activity
from raycompile.settings import Settings

_SHORTEST_WAIT_S = 10.0
_LONGEST_WAIT_S = 3600.0
_WITHOUT_THE_HEAD_S = 0.3  # This machine's folder answers sooner. A miss may wait for a starting cluster.

_Answer = TypeVar("_Answer")


class StoreClient:
    def __init__(self, settings: Settings, is_off: bool, wait_if_skipped_s: float = 0.0) -> None:
        self._wait_if_skipped_s = wait_if_skipped_s
        self._settings = settings
        self._is_off = is_off

        self.waits_for_start = True
        """False for a graph that compiles here in less time than the cluster takes to open its store."""
        self.has_failed = False
        """Whether the latest question got no answer, so that its miss says nothing of the store's content."""

    @property
    def spec(self) -> StoreSpec | None:
        """None if the store is not to be used."""
        if self._is_off or config.force_disable_caches:
            return None
        return self._settings.store_spec(config.cache_key_tag, config.job_id or "")

    @property
    def is_skipped_for_now(self) -> bool:
        return not self.waits_for_start and not registry.client_for(self._settings.cluster).has_store

    def fetch(self, kind: EntryKind, key: str) -> bytes | None:
        if (spec := self.spec) is None:
            return None
        return self._ask(Fetch(spec, spec.name(kind, key)))

    def prefetch(self, kind: EntryKind, keys: Iterable[str]) -> None:
        if (spec := self.spec) is not None and (names := tuple(spec.name(kind, key) for key in keys)):
            self._ask(Prefetch(spec, names))

    def put(self, kind: EntryKind, key: str, value: bytes, replace: bool = False) -> None:
        """Returns once the sidecar has the value, so that an exit right afterwards does not lose it."""
        if (spec := self.spec) is not None and spec.may_write:
            self._ask(Put(spec, spec.name(kind, key), value, replace))

    def _ask(self, question: Question[_Answer]) -> _Answer | None:
        wait_s = min(max(_SHORTEST_WAIT_S, self._settings.patience_s), _LONGEST_WAIT_S)
        client = registry.client_for(self._settings.cluster)
        if not (self.waits_for_start or isinstance(question, Put)):
            if not client.has_store:
                wait_s = self._wait_if_skipped_s
            elif not (client.is_up or (self.spec and self.spec.is_url)):
                wait_s = _WITHOUT_THE_HEAD_S
        with (
            contextlib.suppress(NoAnswerError, concurrent.futures.TimeoutError),
            activity.waiting("the store"),
        ):
            self.has_failed = True
            answer = client.call(question).result(wait_s)
            self.has_failed = False
            return answer
        return None
