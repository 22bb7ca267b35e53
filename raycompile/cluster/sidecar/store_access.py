"""A sidecar's access to the store. Errors are reported, never raised, and followed by a back-off."""

import contextlib
import functools
import threading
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
    """Reads and writes a store: in this process where it can, or else through the actor on the head node.

    A folder is on the head node. But it may be this machine's too, so it is read here first, which needs no
    Ray. Without a cluster, this machine's folder is the store.
    """

    def __init__(self, on_trouble: Callable[[str], None]) -> None:
        self._on_trouble = on_trouble
        self._here = StoreService()
        self._threads, self._writers = ThreadPoolExecutor(16), ThreadPoolExecutor(16)
        self._puts: set[Future[None]] = set()
        self._retry_at: dict[tuple[str, str], float] = {}
        self._prefetched: dict[Name, bytes | None] = {}
        self.wants_the_head = threading.Event()
        """Set once this machine's folder is not enough."""
        self._head: Future[ActorHandle | None] = Future()
        self._settling = threading.Lock()

    def use_head(self, actor: ActorHandle | None) -> None:
        """None if this machine is the head node, or the cluster is down. A later call replaces it."""
        with self._settling:
            if self._head.done():
                (later := Future[ActorHandle | None]()).set_result(actor)
                self._head = later
            else:
                self._head.set_result(actor)

    def get(self, spec: StoreSpec, names: Sequence[Name]) -> list[bytes | None]:
        found = {name: self._prefetched.pop(name, None) for name in dict.fromkeys(names)}

        def read(get: Callable[[StoreSpec, list[Name]], list[bytes | None]]) -> None:
            if wanted := [name for name, value in found.items() if value is None]:
                found.update(zip(wanted, self._threads.submit(get, spec, wanted).result(_GET_S), strict=True))

        if self.is_readable(spec):
            error = _error_of(lambda: read(self._here.get))
            if None in found.values() and (head := self._head_for(spec)) is not None:
                error = _error_of(lambda: read(functools.partial(_ask, head.get)))
            if error is not None:
                self._back_off(spec, "get", error)
        return [found[name] for name in names]

    def count_missing(self, spec: StoreSpec, names: Sequence[Name], is_private: bool) -> int:
        """In the store that other machines read, whatever this machine's folder has."""
        if (head := self._head_for(spec)) is None and not (is_private or spec.is_url):
            raise ConnectionError("the store is on the head node, which cannot be reached")
        found = self._here.get(spec, list(names)) if head is None else _ask(head.get, spec, list(names))
        return found.count(None)

    def is_readable(self, spec: StoreSpec) -> bool:
        return not self._is_backing_off(spec, "get")

    def prefetch(self, spec: StoreSpec, names: Sequence[Name]) -> bool:
        """Returns whether all were there. A miss is not remembered: another rank may soon store it."""
        self._prefetched.update(zip(names, values := self.get(spec, names), strict=True))
        return None not in values

    def put(self, spec: StoreSpec, name: Name, value: bytes, replace: bool = False) -> None:
        """Write in the background."""

        def write() -> None:
            if (head := self._head_for(spec)) is None:
                self._here.put(spec, name, value, replace)
                return
            _ask(head.put, spec, name, value, replace)
            # Another folder of that name, on this machine, would go on giving the old value.
            with contextlib.suppress(Exception):
                if replace and self._here.get(spec, [name])[0] not in (None, value):
                    self._here.put(spec, name, value, replace)

        def put() -> None:
            if not self._is_backing_off(spec, "put") and (error := _error_of(write)) is not None:
                self._back_off(spec, "put", error)

        if spec.may_write and self.is_readable(spec):
            self._puts.add(future := self._writers.submit(put))
            future.add_done_callback(self._puts.discard)

    def info(self, spec: StoreSpec, with_a_write: bool) -> object:
        try:
            head = self._head_for(spec)
            return (
                self._here.info(spec, with_a_write) if head is None else _ask(head.info, spec, with_a_write)
            )
        except Exception as error:
            location = redact(spec.location) or "the default folder"
            return {"error": f"{location}: {getattr(error, 'cause', error)}"}

    def finish(self, timeout_s: float) -> None:
        wait(list(self._puts), timeout_s)

    def _head_for(self, spec: StoreSpec) -> ActorHandle | None:
        """A URL needs the user's own credentials. The deadlines for connecting bound the wait."""
        if spec.is_url:
            return None
        self.wants_the_head.set()
        return self._head.result()

    def _is_backing_off(self, spec: StoreSpec, method: str) -> bool:
        return time.monotonic() < self._retry_at.get((spec.location, method), 0.0)

    def _back_off(self, spec: StoreSpec, method: str, error: Exception) -> None:
        self._retry_at[spec.location, method] = time.monotonic() + _BACKOFF_S
        cause = str(getattr(error, "cause", error)) or f"it did not answer in {_GET_S:.0f} s"
        verb = "read" if method == "get" else "write"
        self._on_trouble(f"cannot {verb} {redact(spec.location) or 'it'}: {cause}")


def _ask(method: Any, *arguments: object) -> Any:
    import ray

    return ray.get(method.remote(*arguments), timeout=_ACTOR_S)


def _error_of(work: Callable[[], None]) -> Exception | None:
    try:
        work()
    except Exception as error:
        return error
    return None
