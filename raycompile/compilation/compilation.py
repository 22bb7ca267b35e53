"""The state of one compilation. Each feature keeps its own part of it here."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar, cast

from torch._inductor import config
from torch._inductor.runtime.cache_dir_utils import cache_dir

from raycompile.client import failures
from raycompile.compilation.builds import Builds
from raycompile.compilation.store_client import StoreClient
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.settings import Settings

SERIAL = "compile_threads_is_1"


class FeatureState:
    """What one feature keeps during a compilation. ``Compilation.state`` makes it at its first use."""

    def __init__(self, compilation: "Compilation") -> None:
        self.compilation = compilation

    def close(self) -> None:
        """Called as the compilation closes."""


_State = TypeVar("_State", bound=FeatureState)


class Compilation:
    """There is one for each call of the backend, and within that one for each graph that Inductor compiles.

    It closes when its last user lets go, which need not be the backend. A closed one can still submit builds
    and use the store: a kernel keeps it, for the tuning at its first launch.
    """

    def __init__(self, settings: Settings, compile_threads: int | None = None) -> None:
        self.settings = settings
        self.function = activity.outermost_step()
        """The name of what is being compiled, for the store's notes."""

        self.is_serial = not settings.force and _serial_was_asked_for(
            compile_threads or config.compile_threads
        )
        """The user has asked for one compile thread, so everything is built in this process."""

        self.store = StoreClient(settings, is_off=self.is_serial)
        self.builds = Builds(settings, self.store, cache_dir)

        self.is_timing = False
        """This process is timing a candidate itself. Whatever that compiles must wait for no tuning actor."""

        self.idle_work: list[Callable[[], None]] = []
        """Short optional tasks for the compiling thread, to do while it would only wait. None may raise."""

        self.outermost_graph: Compilation | None = None
        """The compilation of the whole graph that this one is, or is a part of. It lends the GPUs."""
        self._states: dict[type[FeatureState], FeatureState] = {}
        self._users = 0
        self._counting = threading.Lock()

    def for_one_graph(self) -> "Compilation":
        """A new compilation, for the graph that Inductor is about to lower. It takes over the idle work."""
        inner = Compilation(self.settings)
        inner.function = self.function
        inner.outermost_graph = self.outermost_graph if self.is_compiling_a_graph else inner
        inner.store.waits_for_start = self.store.waits_for_start
        inner.idle_work, self.idle_work = self.idle_work, []
        return inner

    @property
    def is_compiling_a_graph(self) -> bool:
        """If so, this will close before the graph first runs."""
        return self.outermost_graph is not None and self._users > 0

    def state(self, kind: type[_State]) -> _State:
        if kind not in self._states:
            self._states.setdefault(kind, kind(self))  # Another thread may have made one meanwhile.
        return cast(_State, self._states[kind])

    def do_idle_work(self, until: Callable[[], bool]) -> None:
        while self.idle_work and not until():
            self.idle_work.pop(0)()

    def warn_or_raise_on_fallback(self, reason: str, cause: str) -> None:
        """The caller is about to do here what the cluster cannot. With ``fallback`` off, that is an error."""
        if not self.settings.fallback:
            raise failures.without_fallback(f"The cluster cannot be used: {cause}")
        counters.warn_once(reason, f"building on this machine, because {cause}")

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """When the last such block ends, on any thread, states are closed and pending builds cancelled."""
        with self._counting:
            self._users += 1
        try:
            yield
        finally:
            with self._counting:
                self._users -= 1
                was_last = not self._users
            if was_last:
                self._close()

    def _close(self) -> None:
        while self._states:
            self._states.popitem()[1].close()
        self.builds.cancel_all()


def _serial_was_asked_for(threads: int | None) -> bool:
    """Inductor also picks one thread on a one-core host, which gains the most from a cluster."""
    if os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", "").strip() == "1":
        return True
    return threads is not None and threads <= 1 and len(os.sched_getaffinity(0)) > 1
