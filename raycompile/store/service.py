"""Batched access to whichever stores clients name."""

import contextlib
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raycompile.jobs.questions import StoreDescription
from raycompile.jobs.store_spec import NO_CAP, Name, StoreSpec
from raycompile.store.files import DeniedError
from raycompile.store.store import Store, describe_cap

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
        if not replace and store.get(name) is not None:
            return
        cap = store.cap(spec.max_bytes, may_write=True)
        is_time_to_prune = store.put(name, value, NO_CAP if cap is None else cap)
        if is_time_to_prune or (cap is None and not self._pruning.locked()):
            threading.Thread(target=self._prune, args=(store, name), daemon=True).start()

    def info(self, spec: StoreSpec, with_a_write: bool) -> StoreDescription:
        store = Store(spec.location)
        if with_a_write:
            store.put(name := spec.name("probes", os.urandom(8).hex()), b"", NO_CAP)
            store.remove(name)
        cap = store.cap(spec.max_bytes if spec.may_write else None)
        found: StoreDescription = {"location": store.location, "cap": describe_cap(cap), "kinds": {}}
        with contextlib.suppress(DeniedError):  # A compile needs no right to list the store.
            found["kinds"] = store.sizes()
        return found

    def _prune(self, store: Store, name: Name) -> None:
        try:
            with self._pruning:
                if (cap := store.settle_cap()) < NO_CAP:
                    store.prune_near(name, cap)
        except Exception:  # Each service has errors of its own, and a later put tries again.
            log.debug("cannot prune %s", store.location, exc_info=True)
