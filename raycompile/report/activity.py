"""What the driver is doing, for the terminal and for the recording."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

from raycompile.report import debug_log, run_summary
from raycompile.report.progress import Progress, has_terminal
from raycompile.report.write_recording import recorder
from raycompile.settings import Settings

_SHORTEST_WAIT_S = 0.001

_T = TypeVar("_T")


class _Thread(threading.local):
    steps: tuple[str, ...] = ()


_thread = _Thread()

after_each_compile: list[Callable[[], object]] = []


def current_step() -> str:
    return _thread.steps[-1] if _thread.steps else ""


def outermost_step() -> str:
    return _thread.steps[0] if _thread.steps else ""


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    outer, began = _thread.steps, time.monotonic()
    _thread.steps = (*outer, name)
    try:
        yield
    finally:
        _thread.steps = outer
        recorder.add("step", name, time.monotonic() - began, depth=len(outer))
        if not outer:
            recorder.flush()
            for work in after_each_compile:
                work()
            run_summary.save()


@contextlib.contextmanager
def compiling(
    name: str, settings: Settings, graph_breaks: tuple[type[Exception], ...] = ()
) -> Iterator[None]:
    """A step for one compile. The outermost one turns on recording and shows progress.

    ``graph_breaks`` are the errors with which Dynamo leaves a function to run eagerly.
    """
    if _thread.steps:
        with step(name):
            yield
        return
    recorder.use(settings.record)
    debug_log.show(settings.debug)
    progress, verb = Progress(name, settings.progress and has_terminal()), "gave up on"
    try:
        with step(name):
            yield
        verb = "compiled"
    except graph_breaks:
        verb = "traced"
        raise
    finally:
        progress.close(verb)


@contextlib.contextmanager
def waiting(what: str) -> Iterator[None]:
    """Record the block as time spent waiting, if this thread is compiling. Other threads do not count."""
    began = time.monotonic()
    try:
        yield
    finally:
        note_wait(what, began)


def note_wait(what: str, began: float) -> None:
    if _thread.steps and (seconds := time.monotonic() - began) > _SHORTEST_WAIT_S:
        recorder.add("wait", what, seconds)


def each_awaited(what: str, items: Iterator[_T]) -> Iterator[_T]:
    """Yield the items, and record the time taken to get each as waiting for ``what``."""
    while True:
        with waiting(what):
            if (item := next(items, None)) is None:
                return
        yield item


def note_winner(name: str, winner: str, timings: Collection[float] = ()) -> None:
    best = min(filter(math.isfinite, timings), default=None)
    recorder.add("winner", name, winner=winner, ms=best, candidates=len(timings))
