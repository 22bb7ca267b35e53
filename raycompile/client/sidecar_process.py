"""One sidecar, from the client's side. Nothing here ever blocks the caller."""

import contextlib
import json
import os
import queue
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping

from raycompile.client import logs
from raycompile.jobs.protocol import AlarmSet, ClusterSpec, Hello, Lost, Notice, Request
from raycompile.system.processes import Helper, module_starter, start_thread, tail

_PACKAGE_FIELDS = ("pip", "uv", "conda", "py_executable", "image_uri")
_EXIT_S = 7.0  # Time for the sidecar to exit. It may still be writing a graph to the store.


def _packages(runtime_env: Mapping[str, object]) -> dict[str, object]:
    """The parts of a Ray job's ``runtime_env`` that actors need in order to have the same packages."""
    packages = {name: runtime_env[name] for name in _PACKAGE_FIELDS if name in runtime_env}
    # A command such as `uv run` reads the project in the job's working folder, and pip can be told to.
    command = str(packages.get("py_executable") or "").strip()
    is_plain_python = not command or (command.startswith("/") and len(command.split()) == 1)
    needs_folder = not is_plain_python or "RAY_RUNTIME_ENV_CREATE_WORKING_DIR" in repr(packages)
    # Ray has by now replaced a local folder by the URI of its upload. We upload none ourselves.
    if needs_folder and "://" in str(runtime_env.get("working_dir")):
        packages["working_dir"] = runtime_env["working_dir"]
    return packages


def _hello(cluster: ClusterSpec, may_start: bool, retry_after_s: float | None) -> Hello:
    """The sidecar's first message. Ray is consulted only if the user's program has imported it."""
    own_cluster = None
    runtime_env: Mapping[str, object] = {}
    with contextlib.suppress(ValueError, KeyError, TypeError):  # Set by `ray job submit`.
        runtime_env = dict(json.loads(os.environ["RAY_JOB_CONFIG_JSON_ENV_VAR"])["runtime_env"])
        own_cluster = os.environ["RAY_ADDRESS"]
    # A module of the user's own may be named ray. Only the real one has this extension.
    ray = sys.modules.get("ray") if "ray._raylet" in sys.modules else None
    if hasattr(ray, "is_initialized") and ray is not None and ray.is_initialized():
        if ray.util.client.ray.is_connected():
            own_cluster = "ray://" + ray.util.client.ray.get_context().client_worker._conn_str
        else:
            context = ray.get_runtime_context()
            own_cluster, runtime_env = context.gcs_address, context.runtime_env
    packages = {} if cluster.address == "local" else _packages(runtime_env)
    name = f"{os.path.basename(sys.argv[0] if sys.argv else '')} ({os.getpid()} on {socket.gethostname()})"
    return Hello(cluster, own_cluster, json.dumps(packages, sort_keys=True), name, may_start, retry_after_s)


class SidecarProcess:
    """Starts a sidecar, and exchanges messages with it on a reader thread and a writer thread."""

    def __init__(
        self,
        cluster: ClusterSpec,
        deliver: Callable[["SidecarProcess", list[Notice]], None],
        may_start: bool = True,
        retry_after_s: float | None = None,
    ) -> None:
        """Raises OSError if the sidecar, or a thread for it, cannot start."""
        self._hello = _hello(cluster, may_start, retry_after_s)
        self._deliver = deliver
        self._outbox: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        start = module_starter("raycompile.cluster.sidecar.main", os.environ, runs_user_code=False)
        self._helper = Helper(start, logs.new())
        try:
            self._writer = start_thread("raycompile-writer", self._write)
            start_thread("raycompile-reader", self._read)
        except OSError:
            self.close()
            self._helper.close()
            raise

    def send(self, request: Request) -> None:
        self._outbox.put(request)

    def close(self) -> None:
        """Send what is queued, and let the sidecar leave the cluster. It is killed if it takes too long."""
        connection = self._helper.connection
        connection.deadline = min(connection.deadline, time.monotonic() + _EXIT_S)
        self._outbox.put(None)

    def wait_closed(self) -> None:
        self._writer.join(2 * _EXIT_S)

    def _write(self) -> None:
        connection = self._helper.connection
        with contextlib.suppress(OSError):  # The reader reports it.
            connection.send(self._hello)
        is_closed = False
        while not is_closed:
            batch = [self._outbox.get()]
            while not self._outbox.empty():
                batch.append(self._outbox.get())
            requests = [request for request in batch if request is not None]
            is_closed = len(requests) < len(batch)
            with contextlib.suppress(OSError):
                if requests:
                    connection.send(requests)
        connection.hang_up()
        self._helper.end(grace_s=max(0.0, connection.deadline - time.monotonic()))

    def _read(self) -> None:
        alarm = None
        with contextlib.suppress(EOFError, OSError):
            while True:
                message = self._helper.connection.recv()
                if isinstance(message, AlarmSet):
                    alarm, message = message, []
                self._deliver(self, message)
        self.close()
        self.wait_closed()
        if alarm is not None and self._helper.process.returncode == -signal.SIGALRM:
            lost = Lost(alarm.cause)
        else:
            last_line = tail(self._helper.output).rpartition("\n")[2]
            lost = Lost(f"the sidecar process ended. {last_line}".strip(), is_clusters_fault=False)
        self._deliver(self, [lost])
        self._helper.close()
