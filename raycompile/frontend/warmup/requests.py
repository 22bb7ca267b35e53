"""Asks the cluster to get ready, unless the store suggests that nothing will have to be built."""

import concurrent.futures
import functools
import itertools
from collections.abc import Callable
from contextvars import ContextVar

import torch

from raycompile.compilation.compilation import Compilation
from raycompile.graph.remote import actors_toolchain
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import WARM_WORKERS, StartWorkers
from raycompile.jobs.questions import Fetch, Put
from raycompile.jobs.toolchain import Toolchain
from raycompile.system import machine
from raycompile.torch_api.traits import tunes_widely

_MARK_WAIT_S = 2.0
_LARGE_MODEL = 48  # In modules. One layer of a transformer has about a dozen.


class Warmup:
    """The store has a *mark* for each frame that was compiled. Once it is found, no worker starts early."""

    def __init__(
        self, compilation: Compilation, frame_key: str | None = None, options: dict[str, object] | None = None
    ) -> None:
        """Starts to look for the frame's mark, and does not wait for the answer."""
        self.compilation = compilation

        self.options = options or {}
        """Inductor's, which are not yet in force while Dynamo traces."""

        self._lookup: tuple[Fetch, concurrent.futures.Future[bytes | None]] | None = None
        if frame_key is not None and (store := compilation.store.spec) is not None:
            fetch = Fetch(store, store.name("graphs", frame_key))
            self._lookup = fetch, compilation.builds.client.call(fetch)

    def start_workers(self, toolchain: Toolchain, header: Job | None = None, count: int = 0) -> None:
        client = self.compilation.builds.client
        workers = min(
            self.compilation.settings.max_workers, count or WARM_WORKERS * (2 if tunes_widely() else 1)
        )
        request = StartWorkers(toolchain, workers, header)
        if toolchain.kind == "graph" and self._cluster_is_starting():
            # Graph actors take the longest to start, so they do not wait to hear whether they are needed.
            client.warm(request)
        else:
            self.unless_marked(lambda: client.warm(request))

    def start_template(self, model: torch.nn.Module | None) -> None:
        """A large model on a GPU will have work for graph actors, which take as long to start as Dynamo."""
        parts = () if model is None else itertools.islice(torch.nn.Module.named_modules(model), _LARGE_MODEL)
        is_large = len(list(parts)) == _LARGE_MODEL and torch.cuda.is_initialized()
        if is_large and machine.has_spare_cores() and not self.compilation.is_serial:
            request = StartWorkers(actors_toolchain.describe(torch.cuda.current_device()), 2)
            self.unless_marked(functools.partial(self.compilation.builds.client.warm, request))

    def _cluster_is_starting(self) -> bool:
        """A store on the head node answers at once, if its actor is there."""
        return self._lookup is not None and not self._lookup[0].store.is_url and not self._lookup[1].done()

    def unless_marked(self, prepare: Callable[[], object]) -> None:
        """``prepare`` may be called on the client's thread, so it must not wait."""
        if self._lookup is None:
            prepare()
        else:
            self._lookup[1].add_done_callback(
                lambda mark: prepare() if mark.exception() or not mark.result() else None
            )

    def mark(self) -> None:
        """Call this once the frame is compiled."""
        if self._lookup is None:
            return
        (fetch, found), client = self._lookup, self.compilation.builds.client
        put = Put(fetch.store, fetch.name, b"seen", replace=False)
        if found.done() and not found.exception() and not found.result():
            # The sidecar is answering. An exit right after the compile would drop a mark that is on its way.
            concurrent.futures.wait([client.call(put)], _MARK_WAIT_S)
        else:
            self.unless_marked(lambda: client.call(put))


tracing: ContextVar[Warmup | None] = ContextVar("raycompile_tracing", default=None)
"""That of the frame which Dynamo is tracing."""
