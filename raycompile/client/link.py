"""One sidecar, from the client's side. Nothing here ever blocks the caller."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

from raycompile.client import logs
from raycompile.jobs.protocol import Hello, Lost, Notice, Request
from raycompile.processes import Helper, tail

_PACKAGE_FIELDS = ("pip", "uv", "conda", "py_executable", "image_uri")
_EXIT_S = 7.0  # It may have a last graph to store.


def _hello(address: str | None, may_start: bool) -> Hello:
    """Asks Ray where this process is only if the user has imported Ray."""
    own_cluster = None
    runtime_env: Mapping[str, Any] = {}
    with contextlib.suppress(ValueError, KeyError, TypeError):  # Set by `ray job submit`.
        runtime_env = dict(json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])["runtime_env"])
    ray = sys.modules.get("ray")
    if hasattr(ray, "is_initialized") and ray is not None and ray.is_initialized():
        if ray.util.client.ray.is_connected():
            own_cluster = "ray://" + ray.util.client.ray.get_context().client_worker._conn_str
        else:
            context = ray.get_runtime_context()
            own_cluster, runtime_env = context.gcs_address, context.runtime_env
    packages = {
        name: runtime_env[name] for name in _PACKAGE_FIELDS if name in runtime_env and address != "local"
    }
    name = f"{os.path.basename(sys.argv[0] if sys.argv else '')} ({os.getpid()} on {socket.gethostname()})"
    return Hello(address, own_cluster, json.dumps(packages, sort_keys=True), name, may_start)


class Link:
    def __init__(
        self, address: str | None, deliver: Callable[["Link", list[Notice]], None], may_start: bool = True
    ) -> None:
        hello = _hello(address, may_start)
        self._deliver = deliver
        self._helper = Helper("raycompile.cluster.sidecar", os.environ, logs.new())
        self._helper.connection.send(hello)
        self._outbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="raycompile-writer", daemon=True)
        self._writer.start()
        threading.Thread(target=self._read, name="raycompile-reader", daemon=True).start()

    def send(self, request: Request) -> None:
        self._outbox.put(request)

    def close(self) -> None:
        """Let the sidecar say goodbye to the cluster, and kill it if it will not."""
        self._helper.hang_up()
        self._outbox.put(None)

    def wait_closed(self) -> None:
        self._writer.join(2 * _EXIT_S)

    def _write(self) -> None:
        while True:
            batch = [self._outbox.get()]
            while not self._outbox.empty():
                batch.append(self._outbox.get())
            if any(request is None for request in batch):
                break
            with contextlib.suppress(OSError):  # The reader reports it.
                self._helper.connection.send(batch)
        try:
            self._helper.process.wait(_EXIT_S)
        except subprocess.TimeoutExpired:
            self._helper.process.kill()
            self._helper.process.wait()

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._deliver(self, self._helper.connection.recv())
        last_line = tail(self._helper.output).rpartition("\n")[2]
        self._deliver(self, [Lost(f"the sidecar process ended. {last_line}".strip())])
        self._writer.join()
        self._helper.close()
