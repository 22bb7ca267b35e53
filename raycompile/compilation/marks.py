"""Notes in the store that a frame or a program has been compiled. For those, no worker starts early."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from raycompile.client import registry
from raycompile.compilation.store_client import StoreClient
from raycompile.jobs.questions import Fetch, Put
from raycompile.jobs.store_spec import StoreSpec
from raycompile.settings import Settings
from raycompile.system import program

_WRITE_S = 2.0


class Mark:
    def __init__(self, settings: Settings, store: StoreSpec, key: object) -> None:
        """Starts to look for it, and does not wait for the answer."""
        self._client, self._store = registry.client_for(settings.cluster), store
        self._name = store.name("graphs", repr((settings.namespace_or_user, torch.__version__, key)))
        self._lookup = self._client.call(Fetch(store, self._name))

    def is_missing(self) -> bool:
        """This waits for the answer."""
        return bool(self._lookup.exception() or not self._lookup.result())

    @property
    def is_known(self) -> bool:
        return self._lookup.done()

    @property
    def is_known_to_be_there(self) -> bool:
        return self.is_known and not self.is_missing()

    def if_missing(self, work: Callable[[], object]) -> None:
        """``work`` may be called on the client's thread, so it must not wait."""
        self._lookup.add_done_callback(lambda _: self.is_missing() and work())

    def set(self) -> None:
        put = functools.partial(self._client.call, Put(self._store, self._name, b"seen", replace=False))
        if self._lookup.done() and not self._lookup.exception() and self.is_missing():
            # The sidecar is answering. An exit right after the compile would drop a mark that is on its way.
            concurrent.futures.wait([put()], _WRITE_S)
        else:
            self.if_missing(put)


def look_for(settings: Settings, store: StoreClient, key: object) -> Mark | None:
    """None if the store is not used."""
    return None if (spec := store.spec) is None else Mark(settings, spec, key)


def of_program(settings: Settings, store: StoreClient) -> Mark | None:
    return look_for(settings, store, ("program", program.name()))


_has_compiled = False


@contextlib.contextmanager
def noting_first_compile(settings: Settings, store: StoreClient) -> Iterator[None]:
    """Around each compile. From the first on, the program needs no head start, now or in its later runs."""
    global _has_compiled
    mark = None if _has_compiled else of_program(settings, store)
    if not _has_compiled:
        program.head_start().knock()
    yield
    _has_compiled = True
    if mark is not None:
        mark.set()
