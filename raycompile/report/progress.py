"""A live line on the terminal during a compile, and one line afterwards."""

import contextlib
import logging
import os
import sys
import threading
import time

from raycompile.report.counters import FALLBACK, counters
from raycompile.system import machine
from raycompile.system.processes import start_thread
from raycompile.system.redaction import printable

log = logging.getLogger("raycompile")

_SHOW_AFTER_S = 1.0
_REDRAW_S = 0.25


def has_terminal() -> bool:
    with contextlib.suppress(AttributeError, ValueError):  # sys.stderr is None, or closed.
        return sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and machine.rank() == 0
    return False


class Progress:
    """Shows the counts of one compile, once it has run for a second."""

    def __init__(self, name: str, is_shown: bool) -> None:
        self._name = printable(name)
        self._began, self._before = time.monotonic(), counters.totals()
        self._is_over = threading.Event()
        self._thread: threading.Thread | None = None
        if is_shown:
            with contextlib.suppress(OSError):  # At the limit on threads, the compile goes on unseen.
                self._thread = start_thread("raycompile-progress", self._show)

    def close(self, verb: str) -> None:
        self._is_over.set()
        if (seconds := time.monotonic() - self._began) < _SHOW_AFTER_S:
            return
        summary = f"raycompile: {verb} {self._name} in {seconds:.1f} s: {self._counts()}"
        if self._thread is None:
            log.info("%s", summary)
            return
        self._thread.join()
        with contextlib.suppress(OSError, ValueError):  # The terminal has gone.
            from tqdm import tqdm

            tqdm.write(summary, sys.stderr)

    def _show(self) -> None:
        if self._is_over.wait(_SHOW_AFTER_S):
            return
        from tqdm import tqdm  # tqdm shares the terminal properly with a training loop's own bars.

        with (
            contextlib.suppress(OSError, ValueError),
            tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True) as line,
        ):
            while not self._is_over.is_set():
                seconds = time.monotonic() - self._began
                status = f"{self._counts()}, {counters.workers} workers"
                line.set_description_str(f"raycompile: {seconds:.0f} s, {status} ({self._name})")
                self._is_over.wait(_REDRAW_S)

    def _counts(self) -> str:
        new = counters.totals() - self._before
        built, timed = new["compiled_remote"], new["benchmarked_remote"] + new["benchmarked_local"]
        text = f"{built} built, {new['cache_hits'] + new['deduplicated']} cached, {timed} timed"
        if new["graph_cache_hits"]:
            text += ", graph from the store"
        if new["compiled_local"]:
            reasons = ", ".join(name.removeprefix(FALLBACK) for name in new if name.startswith(FALLBACK))
            text += f", {new['compiled_local']} built here ({reasons})"
        return text
