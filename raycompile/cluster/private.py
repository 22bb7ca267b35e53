"""The private Ray instance, shared by one user's processes in one job or container.

The first sidecar to bind an abstract Unix socket starts a keeper, which starts Ray. Every sidecar stays
connected to that socket, and the keeper ends Ray soon after the last one goes. An abstract socket has no
file to clean up or to lock, and belongs to one network namespace, as loopback does.
"""

import contextlib
import errno
import hashlib
import json
import os
import secrets
import selectors
import socket
import struct
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

from raycompile.cluster.discovery import NoClusterError
from raycompile.processes import Guard, give_way, start_module

LINGER_S = 3.0
_OBJECT_STORE_BYTES = 256 * 2**20

# Ray puts sockets some 75 bytes below its temp folder, and a socket's path may have 107.
_LONGEST_TEMP_PARENT = 20

RAY_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to 127.0.0.1, on Linux too.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}


def use_private_environment() -> None:
    """Drop this process's Ray settings, which were meant for some other cluster."""
    for name in [name for name in os.environ if name.startswith("RAY_")]:
        del os.environ[name]
    os.environ.update(RAY_ENV)


class Lease:
    """Keeps the private instance alive for as long as this process lives."""

    def __init__(self, release: str, may_start: bool) -> None:
        self._may_start = may_start
        namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid")]
        sharers = (os.getuid(), os.environ.get("SLURM_JOB_ID"), namespaces, sys.executable, release)
        self._name = "\0raycompile-" + hashlib.sha256(repr(sharers).encode()).hexdigest()[:24]
        self._socket = self._connect()

    def wait(self) -> tuple[str, str]:
        """The instance's address and token, once it is up."""
        for _ in range(2):
            with contextlib.suppress(ConnectionError), self._socket.makefile() as lines:
                if line := lines.readline():
                    answer = json.loads(line)
                    if "error" in answer:
                        raise NoClusterError(f"the private Ray instance did not start: {answer['error']}")
                    return answer["address"], answer["token"]
            self._socket = self._connect()  # That keeper was on its way out.
        raise NoClusterError("the private Ray instance ended as it started")

    def _connect(self) -> socket.socket:
        while True:
            with socket.socket(socket.AF_UNIX) as listener:
                try:
                    listener.bind(self._name)
                except OSError as error:
                    if error.errno != errno.EADDRINUSE:
                        raise
                else:
                    if not self._may_start:
                        raise NoClusterError(
                            "no cluster was started on this machine, and no private instance is running"
                        )
                    listener.listen(socket.SOMAXCONN)
                    start_module(__name__, listener.fileno(), os.environ, sys.stderr.buffer)
            connection = socket.socket(socket.AF_UNIX)
            try:
                connection.connect(self._name)
            except ConnectionError:  # Bound and not yet listening, or just closed.
                time.sleep(0.05)
            else:
                if _is_ours(connection):
                    return connection
                self._name += secrets.token_hex(4)  # Another user has taken the name.
            connection.close()


def _is_ours(connection: socket.socket) -> bool:
    _pid, uid, _gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.getuid())


def _start_ray(folder: str, token: str) -> Any:
    # Ray's head asks cloud metadata addresses which provider it is on, unless it finds this file in HOME.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(
        HOME=folder,
        RAY_TMPDIR=folder,
        RAY_AUTH_TOKEN=token,
        RAY_worker_niceness="0",  # With Ray's 15 more, a busy host would starve the coordinator.
        RAY_process_group_cleanup_enabled="0",  # Or each worker gets a group that the guard does not kill.
        PYTHONPATH=os.pathsep.join(sys.path),
    )
    from ray._private.node import Node
    from ray._private.utils import get_num_cpus
    from ray.cluster_utils import Cluster

    # Ray waits for this server even with the dashboard off. It costs a second and 100 MB.
    Node.start_api_server = lambda *args, **kwargs: None
    cluster = Cluster(shutdown_at_exit=False)
    cluster.add_node(
        num_cpus=max(1, min(len(os.sched_getaffinity(0)), int(get_num_cpus()))),
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
    )
    return cluster


def main(fd: int) -> None:
    """The keeper."""
    listener = socket.socket(fileno=fd)
    listener.set_inheritable(False)
    give_way()  # Ray starts half a dozen processes at once, which must not take the driver's core.
    temp = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="rayc-", dir=temp if len(temp) <= _LONGEST_TEMP_PARENT else "/tmp")
    guard = Guard(os.getpgrp(), folder)  # Ray's processes are in this process's group.
    token = secrets.token_hex(32)
    cluster = None
    try:
        cluster = _start_ray(folder, token)
        answer = {"address": cluster.gcs_address, "token": token}
    except Exception as error:
        answer = {"error": "".join(traceback.format_exception_only(error)).strip()}

    events = selectors.DefaultSelector()
    events.register(listener, selectors.EVENT_READ)
    used_at = time.monotonic()
    while time.monotonic() - used_at < LINGER_S and (cluster is None or _is_whole(cluster)):
        for key, _ in events.select(0.25):
            if key.fileobj is listener:
                user, _address = listener.accept()
                with contextlib.suppress(ConnectionError):
                    if _is_ours(user):
                        user.sendall(json.dumps(answer).encode() + b"\n")
                        events.register(user, selectors.EVENT_READ)
            else:
                events.unregister(key.fileobj)
        if len(events.get_map()) > 1:
            used_at = time.monotonic()
    listener.close()
    guard.close()


def _is_whole(cluster: Any) -> bool:
    return not any(kind in ("gcs_server", "raylet") for kind, _ in cluster.head_node.dead_processes())
