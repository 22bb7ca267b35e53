"""The private Ray instance, shared by one user's processes in one job or container.

The first sidecar starts a supervisor, which starts Ray. Every sidecar stays connected to the supervisor,
which ends Ray soon after the last one goes.
"""

import contextlib
import json
import os
import re
import secrets
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING

from raycompile.cluster.sidecar import ray_node
from raycompile.cluster.sidecar.discovery import NoClusterError
from raycompile.system.processes import PACKAGE, Guard, lower_priority, start_module
from raycompile.system.rendezvous import Rendezvous, is_same_user
from raycompile.workers import template

if TYPE_CHECKING:
    from ray.cluster_utils import Cluster

LINGER_S = 3.0

START_S = 150.0
"""For an overloaded host. An idle one takes two or three."""

# Ray puts sockets some 75 bytes below its temp folder, and a socket's path may have 107. It also passes the
# folder through command lines that it splits at spaces.
_PATH_FOR_RAY = re.compile(r"[\w./-]{1,34}", re.ASCII)
_OTHER_TEMP_FOLDERS = "/tmp", "/var/tmp", "/dev/shm"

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


def is_running(release: str) -> bool:
    return Rendezvous(release).knock()


class Lease:
    """Keeps the private instance alive for as long as this process lives."""

    def __init__(self, release: str, may_start: bool) -> None:
        self._may_start = may_start
        self._rendezvous = Rendezvous(release)
        self._socket = self._rendezvous.connect(self._start_supervisor)

    def wait(self) -> tuple[str, str]:
        """The instance's address and token, once it is up."""
        for _ in range(2):
            with contextlib.suppress(ConnectionError), self._socket.makefile() as lines:
                if line := lines.readline():
                    answer = json.loads(line)
                    if "error" in answer:
                        raise NoClusterError(f"the private Ray instance did not start: {answer['error']}")
                    return answer["address"], answer["token"]
            # That supervisor was on its way out.
            self._socket = self._rendezvous.connect(self._start_supervisor)
        raise NoClusterError("the private Ray instance ended as it started")

    def _start_supervisor(self, listener: int) -> None:
        if not self._may_start:
            raise NoClusterError("no cluster was started on this machine, and no private instance is running")
        env = {**os.environ, template.NODE_VARIABLE: template.PRIVATE_NODE}
        start_module(__name__, listener, env, sys.stderr.buffer, runs_user_code=False)


def _make_folder() -> tuple[str, str]:
    """A new folder that can hold sockets: its path, and a path to it that Ray can use."""
    for parent in (tempfile.gettempdir(), *_OTHER_TEMP_FOLDERS):
        folder = None
        try:
            for_ray = folder = tempfile.mkdtemp(prefix="rayc-", dir=parent)
            if not _PATH_FOR_RAY.fullmatch(folder):  # The descriptor stays open for as long as Ray runs.
                for_ray = f"/proc/{os.readlink('/proc/self')}/fd/{os.open(folder, os.O_RDONLY)}"
            with socket.socket(socket.AF_UNIX) as probe:
                probe.bind(f"{for_ray}/probe")
            return folder, for_ray
        except OSError as error:
            last_error = error
            if folder is not None:
                shutil.rmtree(folder, ignore_errors=True)
    raise last_error


def _start_ray(folder: str, token: str) -> "Cluster":
    # Ray's head asks cloud metadata addresses which provider it is on, unless it finds this file in HOME.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
    # Actors must run this very copy, without seeing the user's files that may lie beside it.
    (modules := Path(folder, "modules")).mkdir()
    (modules / PACKAGE.name).symlink_to(PACKAGE)
    os.environ.update(
        HOME=folder,
        RAY_TMPDIR=folder,
        RAY_AUTH_TOKEN=token,
        RAY_worker_niceness="0",  # With Ray's 15 more, a busy host would starve the coordinator.
        RAY_process_group_cleanup_enabled="0",  # Or each worker gets a group that the guard does not kill.
        RAY_gcs_server_port_wait_time_s=str(int(START_S)),
        RAY_NUM_REDIS_GET_RETRIES=str(int(START_S)),
        RAY_worker_register_timeout_seconds=str(int(START_S)),
        RAY_health_check_failure_threshold=str(int(START_S)),  # Its only node is slow, and is never lost.
        PYTHONPATH=os.pathsep.join([str(modules), *sys.path]),
    )
    return ray_node.start(folder)


def main(fd: int) -> None:
    """Run the supervisor: start Ray, hand its address to sidecars, and end it when all have gone."""
    listener = socket.socket(fileno=fd)
    listener.set_inheritable(False)
    lower_priority()  # Ray starts half a dozen processes at once, which must not take the driver's core.
    token = secrets.token_hex(32)
    cluster = guard = None
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, START_S)  # A supervisor that is stuck would hold the name for ever.
    try:
        folder, for_ray = _make_folder()
        guard = Guard(os.getpgrp(), folder)  # Ray's processes are in this process's group.
        cluster = _start_ray(for_ray, token)
        answer = {"address": cluster.gcs_address, "token": token}
    except Exception as error:
        answer = {"error": "".join(traceback.format_exception_only(error)).strip()}
    signal.setitimer(signal.ITIMER_REAL, 0)

    events = selectors.DefaultSelector()
    events.register(listener, selectors.EVENT_READ)
    used_at = time.monotonic()
    while time.monotonic() - used_at < LINGER_S and (cluster is None or _is_running(cluster)):
        for key, _ in events.select(0.25):
            if key.fileobj is listener:
                user, _address = listener.accept()
                with contextlib.suppress(ConnectionError):
                    if is_same_user(user):
                        user.sendall(json.dumps(answer).encode() + b"\n")
                        events.register(user, selectors.EVENT_READ)
            else:
                events.unregister(key.fileobj)
        if len(events.get_map()) > 1:
            used_at = time.monotonic()
    listener.close()
    if guard is not None:
        guard.close()


def _is_running(cluster: "Cluster") -> bool:
    return not any(kind in ("gcs_server", "raylet") for kind, _ in cluster.head_node.dead_processes())
