"""One stretch of compiling: its settings, and its way to the client."""

import concurrent.futures
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from raycompile.client import failures, registry
from raycompile.client.calls import NoAnswerError
from raycompile.client.ticket import Build, Order, ticket_name
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import Job
from raycompile.jobs.protocol import WARM_WORKERS, Fetch, Keep, Prefetch, Priority, Question, Warm
from raycompile.jobs.stored import StoreSpec
from raycompile.jobs.toolchain import Toolchain
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.settings import Settings

if TYPE_CHECKING:
    from raycompile.inductor.bench import Bench
    from raycompile.inductor.template_hooks import Contest

_STORE_S = 10.0
_MARK_S = 2.0

SERIAL = "compile_threads_is_1"
_WIDE_TUNING = ("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning")


def _serial_was_asked_for(threads: int | None) -> bool:
    """Inductor also picks one thread on a one-core host, which gains the most from a cluster."""
    if os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "").strip() == "1":
        return True
    return threads is not None and threads <= 1 and len(os.sched_getaffinity(0)) > 1


class Session:
    def __init__(self, settings: Settings, compile_threads: int | None = None) -> None:
        self.settings = settings
        self.is_serial = not settings.force and _serial_was_asked_for(
            compile_threads or config.compile_threads
        )
        self._pending: set[Build] = set()
        self._failed: dict[tuple[str, str], Build] = {}
        self._benches: dict[int, Bench] = {}
        self._sketch: Fetch | None = None
        self._seen: concurrent.futures.Future[bytes | None] | None = None

        self.is_small = False
        """Its graph compiles here in less time than a cluster takes to start."""

        self.graph_key = ""
        """Inductor's, once it has looked in its cache."""

        self.may_lend = False
        """Someone will close this session before the compiled function runs, so its GPU can be lent."""

        self.holds_gpu = False
        """It is timing something itself. That may compile more, which must then wait for no actor."""

        self.contests: dict[tuple[str, str], list[Contest]] = {}
        """The choices among template candidates, by Inductor's name and key for their inputs."""

        self.first_candidate: Any = None
        """The GEMM that is being lowered, and what Inductor generated for its first candidate."""

        self.gemms_to_come: list[Any] = []
        """Those of the backward graph."""

        self.seen_nodes: set[str] = set()
        """What the scheduler's nodes look like that have been sent to be timed ahead."""

    @property
    def is_tuning_widely(self) -> bool:
        """Otherwise there is too little to time for a second CUDA context to pay."""
        return any(getattr(config, name) for name in _WIDE_TUNING)

    @property
    def store(self) -> StoreSpec | None:
        if self.is_serial or config.force_disable_caches:
            return None
        return self.settings.store_spec(torch.compiler.config.cache_key_tag)

    def fetch(self, kind: str, key: str) -> bytes | None:
        if (store := self.store) is None:
            return None
        return self._answer(Fetch(store, store.name(kind, key)))

    def prefetch(self, kind: str, keys: Iterable[str]) -> None:
        if (store := self.store) is not None and (names := tuple(store.name(kind, key) for key in keys)):
            self._answer(Prefetch(store, names))

    def keep(self, kind: str, key: str, value: bytes, replace: bool = False) -> None:
        if (store := self.store) is not None and store.may_write:
            self._answer(Keep(store, store.name(kind, key), value, replace))

    def _answer(self, question: Question) -> bytes | None:
        wait_s = min(max(_STORE_S, self.settings.patience_s), 3600)
        if self._is_ahead_of_store() and not isinstance(question, Keep):
            wait_s = 0
        with (
            contextlib.suppress(NoAnswerError, concurrent.futures.TimeoutError),
            activity.waiting("the store"),
        ):
            return registry.client_for(self.settings.address).call(question).result(wait_s)  # type: ignore[no-any-return]
        return None

    def _is_ahead_of_store(self) -> bool:
        return self.is_small and not registry.client_for(self.settings.address).has_store

    def warm(self, toolchain: Toolchain, header: Job | None = None) -> None:
        client = registry.client_for(self.settings.address)
        workers = min(self.settings.max_workers, WARM_WORKERS * (2 if self.is_tuning_widely else 1))
        self.unless_seen(lambda: client.warm(Warm(toolchain, workers, header)))

    def look_for(self, sketch: str) -> None:
        """Ask, without waiting, whether the store has seen a frame like this one."""
        if (store := self.store) is not None:
            self._sketch = Fetch(store, store.name("graphs", sketch))
            self._seen = registry.client_for(self.settings.address).call(self._sketch)

    def remember(self) -> None:
        if self._sketch is None or self._seen is None:
            return
        client = registry.client_for(self.settings.address)
        mark = Keep(self._sketch.store, self._sketch.name, b"seen", replace=False)
        if self._seen.done() and not self._seen.exception() and not self._seen.result():
            # The sidecar is answering. An exit right after the compile would drop a mark that is on its way.
            concurrent.futures.wait([client.call(mark)], _MARK_S)
        else:
            self.unless_seen(lambda: client.call(mark))

    def unless_seen(self, prepare: Callable[[], object]) -> None:
        """``prepare`` may be called on the client's thread, so it must not wait."""
        if self._seen is None:
            prepare()
        else:
            self._seen.add_done_callback(
                lambda seen: prepare() if seen.exception() or not seen.result() else None
            )

    def submit(
        self, job: Job, destination: Destination, priority: Priority, is_candidate: bool, afresh: bool = False
    ) -> Build:
        """A job that has failed is not tried again: Inductor asks for most builds twice."""
        if (build := self._failed.get((job.key, destination.folder))) is None:
            folder = os.path.join(cache_dir(), "raycompile-failures")
            order = Order(
                job,
                destination,
                self.settings,
                priority,
                is_candidate,
                folder,
                None if afresh or self._is_ahead_of_store() else self.store,
            )
            self._pending.add(build := registry.client_for(self.settings.address).submit(order))
            build.add_done_callback(self._on_built)
        return build

    def _on_built(self, build: Any) -> None:
        self._pending.discard(build)
        if not build.cancelled() and build.exception() is not None:
            self._failed[ticket_name(build.order)] = build

    def hurry(self, builds: Iterable[Build]) -> None:
        if pending := [build for build in builds if not build.done()]:
            registry.client_for(self.settings.address).hurry(pending)

    def hurry_libraries(self) -> None:
        self.hurry([build for build in list(self._pending) if build.order.job.toolchain.kind == "cpp"])

    def cancel(self, builds: Iterable[Build]) -> None:
        if pending := [build for build in builds if not build.done()]:
            registry.client_for(self.settings.address).cancel(pending)

    def keep_here(self, reason: str, cause: str) -> None:
        """The caller is about to do here what the cluster cannot. Without fallback, that is an error."""
        if not self.settings.fallback:
            raise failures.without_fallback(f"The cluster cannot be used: {cause}")
        counters.warn_once(reason, f"building on this machine, because {cause}")

    def bench(self, index: int | None) -> "Bench | None":
        """The way to tuning actors for the GPU with this index."""
        if not self.may_lend or self.holds_gpu or self.is_serial or torch.version.hip:
            return None
        if torch.cuda.is_current_stream_capturing():
            return None
        from raycompile.inductor.bench import Bench

        index = torch.cuda.current_device() if index is None else index
        if index not in self._benches:
            self._benches[index] = Bench(self.settings, index)
        return self._benches[index]

    @contextlib.contextmanager
    def gpu_held(self) -> Iterator[None]:
        """No actor borrows this process's GPUs meanwhile."""
        with contextlib.ExitStack() as stack:
            for bench in list(self._benches.values()):
                stack.enter_context(bench.held())
            stack.callback(setattr, self, "holds_gpu", self.holds_gpu)
            self.holds_gpu = True
            yield

    def finish_decisions(self) -> None:
        for bench in self._benches.values():
            bench.finish_decisions()

    def close(self) -> None:
        """Drop what is still on its way, and take the GPU back. The session can be used again."""
        self.may_lend = False
        while self._benches:
            self._benches.popitem()[1].close()
        self.cancel(list(self._pending))
        self._failed.clear()
        self.contests.clear()
        self.first_candidate = None
