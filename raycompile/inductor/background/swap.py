"""This process's part of a background compile, done in short turns on whichever thread calls."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import preserve_rng_state
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch.utils._python_dispatch import _disable_current_modes

from raycompile.inductor.background.late_guards import LateGuards
from raycompile.inductor.core import context, untrusted_timings
from raycompile.inductor.core.compilation import Compilation
from raycompile.inductor.core.gc_thresholds import collecting_less
from raycompile.inductor.core.tasks import graph_name
from raycompile.inductor.graphs.remote import idle_setup
from raycompile.inductor.graphs.remote.dispatch import Dispatch
from raycompile.inductor.graphs.remote.process_state import ProcessState
from raycompile.inductor.graphs.remote.remote_graph import Stage
from raycompile.report import activity
from raycompile.report.counters import counters

log = logging.getLogger(__name__)

# After this long with no work done for it, a graph counts as awaited, and so falls back to this process.
_NEGLECTED_S = 60.0
_CHECK_S = 0.02


class Swap:
    """Make it within the backend's call, whose state it keeps."""

    def __init__(self, compilation: Compilation, dispatch: Dispatch, guards: LateGuards) -> None:
        self._compilation, self._guards, self._name = compilation, guards, graph_name()
        self._dispatch = dispatch
        self._fake_mode, self._id = TracingContext.get().fake_mode, CompileContext.current_compile_id()
        self._state = ProcessState.capture()
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._is_loaded = False
        self._heard_at = time.monotonic()
        self._threads: set[int] = set()
        self._open = contextlib.ExitStack()
        self._open.enter_context(compilation.kept_open())
        self._open.callback(dispatch.cancel)
        dispatch.forget_real_inputs()

        self.is_pending = True

    def fits(self, inputs: Sequence[object]) -> bool:
        """Whether the code is loaded, and right for these sizes."""
        return self._is_loaded and self._guards.fit(inputs)

    def advance(self) -> None:
        """Do what can be done without waiting, for the cluster or for another thread's compile."""
        self._threads.add(threading.get_ident())
        if compile_lock.acquire(blocking=False):
            try:
                if self.is_pending:
                    self._take_turn()
            finally:
                compile_lock.release()

    def finish(self) -> None:
        """It waits between its turns, since a turn puts the traced state in force for all threads."""
        while self.is_pending:
            with compile_lock:
                if self.is_pending:
                    self._take_turn()
            if self.is_pending:
                self._dispatch.hurry()
                time.sleep(_CHECK_S)

    def end(self) -> None:
        self.is_pending = False
        self._open.close()

    def _take_turn(self) -> None:
        """An error ends the compile, and is raised only with ``fallback`` off."""
        try:
            self._follow()
            if self._dispatch.is_ready:
                self._load()
        except Exception as error:
            self.end()
            counters.add_reason("background_failed")
            if not self._compilation.settings.fallback:
                raise
            log.debug("cannot compile %s", self._name, exc_info=True)
            cause = f"{type(error).__name__}: {error}"
            counters.warn_once(
                self._name, f"{self._name} goes on eagerly, because its compile failed. {cause}"
            )

    def _follow(self) -> None:
        if self._dispatch.has_news or self._dispatch.is_running:
            self._heard_at = time.monotonic()
        if self._dispatch.has_news:
            with self._as_traced():
                self._dispatch.follow()
        elif not idle_setup.do_next(0) and time.monotonic() - self._heard_at > _NEGLECTED_S:
            self._dispatch.hurry()

    def _load(self) -> None:
        # A compile may draw random numbers. Rewinding for no need would make other threads repeat theirs.
        rewound = preserve_rng_state() if self._dispatch.has(Stage.FOR_HERE) else contextlib.nullcontext()
        with (
            self._as_traced(),
            rewound,
            activity.compiling(f"{self._name}, swapped in", self._compilation.settings),
        ):
            self._dispatch.finish()
            self._guards.settle()
        self._is_loaded = True
        self.end()

    @contextlib.contextmanager
    def _as_traced(self) -> Iterator[None]:
        with (
            without_function_modes(),
            _disable_current_modes(),
            self._state.restored(),
            contextlib.nullcontext() if self._gpu is None else torch.cuda.device(self._gpu),
            tracing(TracingContext(self._fake_mode)),
            compile_context(CompileContext(self._id)),
            context.bound(untrusted_timings.steps_may_be_running, len(self._threads) > 1),
            context.entered(self._compilation),
            self._guards.collected(),
            collecting_less(),
        ):
            yield


@contextlib.contextmanager
def without_function_modes() -> Iterator[None]:
    """Dynamo has traced them into the graph already."""
    with contextlib.ExitStack() as stack:
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield
