"""Writes down what this process's compiles did. docs/reports.md has the format."""

import atexit
import json
import os
import socket
import sys
import threading
import time
from collections import Counter
from pathlib import Path

from raycompile._version import __version__
from raycompile.report.counters import counters
from raycompile.system import machine

FORMAT = 1
SUFFIX = ".raycompile.jsonl"


class Recorder:
    """Collects events from any thread. They stay in memory until ``flush``, to keep the driver fast."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._folder = ""
        self._file = Path()
        self._events: list[dict[str, object]] = []
        self._began = 0.0
        self._has_failed = False
        self._counts_before: Counter[str] = Counter()

    @property
    def is_on(self) -> bool:
        return bool(self._folder)

    def use(self, folder: str) -> None:
        """Record into ``folder`` from now on, or nowhere if it is empty."""
        if folder == self._folder:
            return
        self.flush()
        with self._lock:
            host, name = socket.gethostname(), time.strftime("%Y%m%d-%H%M%S")
            self._folder, self._began, self._counts_before = folder, time.monotonic(), counters.totals()
            self._file = Path(folder, f"{name}-{host}-{os.getpid()}-{os.urandom(2).hex()}{SUFFIX}")
            heading = {
                "format": FORMAT,
                "raycompile": __version__,
                "torch": str(getattr(sys.modules.get("torch"), "__version__", "")),
                "program": os.path.basename(sys.argv[0]) if sys.argv else "",
                "host": host,
                "rank": machine.rank(),
                "began": time.time(),
                "job": machine.job_identity(),
            }
            self._events, self._has_failed = [heading] if folder else [], False

    def add(self, kind: str, name: str, seconds: float = 0.0, **details: object) -> None:
        """Record an event that has just ended, and that took ``seconds``."""
        if self._folder:
            end = round(time.monotonic() - self._began, 6)
            with self._lock:
                self._events.append({"kind": kind, "name": name, "end": end, "seconds": seconds, **details})

    def flush(self) -> None:
        with self._lock:
            events, self._events = self._events, []
            if not events or self._has_failed:  # Lines after a gap would spoil those before it.
                return
            events.append({"kind": "counts", "counts": counters.totals() - self._counts_before})
            try:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with self._file.open("a", encoding="utf-8") as file:
                    file.write("".join(json.dumps(event) + "\n" for event in events))
            except OSError as error:
                self._has_failed = True
                counters.warn_once("cannot_record", f"going on without recording: {error}")


recorder = Recorder()
os.register_at_fork(after_in_child=recorder.reset)
atexit.register(recorder.flush)
