"""A sidecar's access to the store. Errors are reported, never raised, and followed by a back-off."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from raycompile.cluster.coordinator.ray_types import ActorHandle
from raycompile.jobs.store_spec import Name, StoreSpec
from raycompile.store.service import StoreService
from raycompile.system.redaction import redact

_GET_S = 15.0
_ACTOR_S = 100.0
_BACKOFF_S = 60.0


class StoreAccess:
    """Reads and writes a store, either in this process or through the actor on the head node."""

    def __init__(self, on_trouble: Callable[[str], None]) -> None:
        self._on_trouble = on_trouble
        self._here = StoreService()
        self._threads = ThreadPoolExecutor(16)
        self._puts: set[Future[None]] = set()
        self._retry_at: dict[tuple[str, str], float] = {}
        self._prefetched: dict[Name, bytes | None] = {}

        self.is_head: Future[bool] = Future()
        """Whether the cluster is a private one, whose store is on this machine and needs no Ray."""

        self.actor: Future[ActorHandle] = Future()
        """The StoreService actor on the head node, once the sidecar has joined the cluster."""

    def get(self, spec: StoreSpec, names: Sequence[Name]) -> list[bytes | None]:
        found = {name: self._prefetched.pop(name, None) for name in dict.fromkeys(names)}
        wanted = [name for name, value in found.items() if value is None]
        if wanted and not self._is_backing_off(spec, "get"):
            self._is_here(spec) or self.actor.result()  # Bounded by the deadlines for connecting.
            try:
                values = self._threads.submit(self._call, "get", spec, wanted).result(_GET_S)
                found.update(zip(wanted, values, strict=True))
            except Exception as error:
                self._back_off(spec, "get", error)
        return [found[name] for name in names]

    def prefetch(self, spec: StoreSpec, names: Sequence[Name]) -> bool:
        """Returns whether all were there. A miss is not remembered: another rank may soon store it."""
        self._prefetched.update(zip(names, values := self.get(spec, names), strict=True))
        return None not in values

    def put(self, spec: StoreSpec, name: Name, value: bytes, replace: bool = False) -> None:
        """Write in the background."""

        def put() -> None:
            try:
                if not self._is_backing_off(spec, "put"):
                    self._call("put", spec, name, value, replace)
            except Exception as error:
                self._back_off(spec, "put", error)

        if spec.may_write and not self._is_backing_off(spec, "get"):
            self._puts.add(future := self._threads.submit(put))
            future.add_done_callback(self._puts.discard)

    def info(self, spec: StoreSpec, with_a_write: bool) -> object:
        try:
            return self._call("info", spec, with_a_write)
        except Exception as error:
            location = redact(spec.location) or "the default folder"
            return {"error": f"{location}: {getattr(error, 'cause', error)}"}

    def finish(self, timeout_s: float) -> None:
        wait(list(self._puts), timeout_s)

    def _is_here(self, spec: StoreSpec) -> bool:
        """Whether this process opens the store itself. A URL needs the user's own credentials."""
        return spec.is_url or self.is_head.result()

    def _call(self, method: str, spec: StoreSpec, *arguments: object) -> Any:
        if self._is_here(spec):
            return getattr(self._here, method)(spec, *arguments)
        import ray

        return ray.get(getattr(self.actor.result(), method).remote(spec, *arguments), timeout=_ACTOR_S)

    def _is_backing_off(self, spec: StoreSpec, method: str) -> bool:
        return time.monotonic() < self._retry_at.get((spec.location, method), 0.0)

    def _back_off(self, spec: StoreSpec, method: str, error: Exception) -> None:
        self._retry_at[spec.location, method] = time.monotonic() + _BACKOFF_S
        cause = str(getattr(error, "cause", error)) or f"it did not answer in {_GET_S:.0f} s"
        verb = "read" if method == "get" else "write"
        self._on_trouble(f"cannot {verb} {redact(spec.location) or 'it'}: {cause}")
