"""This process's part of a background compile, done in short turns on whichever thread calls."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence

from torch._dynamo.convert_frame import compile_lock

from raycompile.background.late_guards import LateGuards
from raycompile.compilation import context, untrusted_timings
from raycompile.graph import idle_setup
from raycompile.graph.call_context import CallContext
from raycompile.link.way import GraphCompile
from raycompile.report import activity
from raycompile.report.counters import counters
from raycompile.torch_api.types import Compiled

log = logging.getLogger(__name__)

# After this long with no work done for it, a graph counts as awaited, and so falls back to this process.
_NEGLECTED_S = 60.0
_CHECK_S = 0.02


class Swap:
    """Make it within the backend's call."""

    def __init__(self, call: CallContext, compile_: GraphCompile) -> None:
        self._call, self._compile, self._name = call, compile_, compile_.request.name
        self._guards = LateGuards(compile_.request.graph, compile_.request.inputs)
        compile_.forget_real_inputs()
        self._heard_at = time.monotonic()
        self._threads: set[int] = set()
        self._was_interrupted = False
        self._open = contextlib.ExitStack()
        self._open.enter_context(call.compilation.kept_open())
        self._open.callback(lambda: self._compile.dispatch.cancel())

        self.is_pending = True
        self.compiled: Compiled | None = None

    def fits(self, inputs: Sequence[object]) -> bool:
        """Whether the code is loaded, and right for these sizes."""
        return self.compiled is not None and self._guards.fit(inputs)

    @property
    def has_news(self) -> bool:
        return self._compile.dispatch.has_news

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
                    self._compile.hurry()
            if self.is_pending:
                time.sleep(_CHECK_S)

    def end(self) -> None:
        self.is_pending = False
        self._open.close()

    def _take_turn(self) -> None:
        """An error ends the compile, and is raised only with ``fallback`` off."""
        dispatch = self._compile.dispatch
        if dispatch.has_news or dispatch.is_running:
            self._heard_at = time.monotonic()
        if not (dispatch.has_news or self._was_interrupted):
            if not idle_setup.do_next(0) and time.monotonic() - self._heard_at > _NEGLECTED_S:
                self._compile.hurry()
            return
        try:
            self._work()
        except Exception as error:
            self.end()
            counters.add_reason("background_failed")
            if not self._call.compilation.settings.fallback:
                raise
            log.debug("cannot compile %s", self._name, exc_info=True)
            cause = f"{type(error).__name__}: {error}"
            counters.warn_once(
                self._name, f"{self._name} goes on eagerly, because its compile failed. {cause}"
            )

    def _work(self) -> None:
        """Ctrl-C may end this anywhere. The next turn then starts over, and finds finished work stored."""
        starts_over, self._was_interrupted = self._was_interrupted, True
        is_busy = context.bound(untrusted_timings.steps_may_be_running, len(self._threads) > 1)
        with self._call.restored(), is_busy, self._guards.collected():
            if starts_over:
                self._compile = self._compile.started_over()
            if (compiled := self._compile.advance(waits=False)) is not None:
                with activity.step(f"{self._name}, swapped in"):
                    self._guards.settle()
                self.compiled = compiled
                self.end()
        self._was_interrupted = False
