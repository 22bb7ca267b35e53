"""Batched access to whichever stores clients name."""

import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raycompile.jobs.store_spec import Name, StoreSpec
from raycompile.store.store import Store

log = logging.getLogger(__name__)


class StoreService:
    """Thread-safe reads and writes of stores. It runs as an actor on the head node, or in a sidecar."""

    def __init__(self) -> None:
        self._readers = ThreadPoolExecutor(16)
        self._pruning = threading.Lock()

    def __repr__(self) -> str:
        return "raycompile store"

    def get(self, spec: StoreSpec, names: Sequence[Name]) -> list[bytes | None]:
        # Opened each time, since a newer release may have changed its format meanwhile.
        store = Store(spec.location)
        return list(self._readers.map(lambda name: store.get(name, spec.may_write), names))

    def put(self, spec: StoreSpec, name: Name, value: bytes, replace: bool) -> None:
        store = Store(spec.location)
        if (replace or store.get(name) is None) and store.put(name, value, spec.max_bytes):
            threading.Thread(target=self._prune, args=(store, name, spec.max_bytes), daemon=True).start()

    def info(self, spec: StoreSpec, with_a_write: bool) -> dict[str, object]:
        store = Store(spec.location)
        if with_a_write:
            store.put(name := spec.name("probes", os.urandom(8).hex()), b"", spec.max_bytes)
            store.remove(name)
        return {"location": store.location, "kinds": store.sizes()}

    def _prune(self, store: Store, name: Name, max_bytes: int) -> None:
        try:
            with self._pruning:
                store.prune_near(name, max_bytes)
        except Exception:  # Each service has errors of its own, and a later put tries again.
            log.debug("cannot prune %s", store.location, exc_info=True)
