"""One helper, from the driver's side."""

import contextlib
import logging
import os
import pickle
import queue
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from raycompile.client import registry
from raycompile.inductor.graphs.backward import LOGGER
from raycompile.system.processes import Helper, tail

log = logging.getLogger(LOGGER)

_CHECK_S = 1.5
LEAST_SHARE = 0.4


class BackwardHelper:
    """A process that compiles one backward graph. Only ``news`` ever blocks the caller."""

    def __init__(self, gpus: object) -> None:
        env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        self._helper = Helper("raycompile.inductor.worker.backward", env)
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()
        self._outbox.put(pickle.dumps(gpus))

        self.key: str | None = None
        """Inductor's key for its graph, once it has started."""

        self.has_ended = False
        self._writer = threading.Thread(target=self._write, name="raycompile-backward", daemon=True)
        try:
            self._writer.start()
            threading.Thread(target=self._read, name="raycompile-backward", daemon=True).start()
        except RuntimeError:  # This process may have no more threads.
            self.stop()
            self._outbox.put(None)
            raise
        registry.adopt(self)

    def send(self, snapshot: bytes) -> None:
        """A later snapshot replaces one that the helper is still compiling."""
        self._outbox.put(snapshot)

    def stop(self) -> None:
        self._helper.process.kill()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._helper.connection.send_bytes(message)

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, content = self._helper.connection.recv()
                if kind == "key":
                    self.key = pickle.loads(content)
                else:
                    self._inbox.put((kind, content))
        self.has_ended = True
        self._inbox.put(None)
        self._outbox.put(None)
        self._writer.join()
        if self._helper.process.wait() > 0:
            log.debug("the backward graph's helper gave up: %s", tail(self._helper.output))
        self._helper.close()

    def news(self) -> Iterator[tuple[str, Any]]:
        """What the helper sends, until it ends or gets so little CPU that the driver would be faster."""
        checked_at, worked_s = time.monotonic(), self._cpu_seconds()
        while True:
            with contextlib.suppress(queue.Empty):
                if (message := self._inbox.get(timeout=_CHECK_S)) is None:
                    return
                try:
                    content = pickle.loads(message[1])
                except Exception:
                    log.debug("cannot read the backward graph's code", exc_info=True)
                    return
                yield message[0], content
            if (passed_s := time.monotonic() - checked_at) >= _CHECK_S and self._inbox.empty():
                checked_at, before_s, worked_s = time.monotonic(), worked_s, self._cpu_seconds()
                if worked_s - before_s < LEAST_SHARE * passed_s:
                    log.debug("the backward graph's helper is too slow")
                    return

    def _cpu_seconds(self) -> float:
        try:
            fields = Path(f"/proc/{self._helper.process.pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return 0.0
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
