"""Finds a helper process that several of one user's processes share, or starts it.

The first to bind an abstract Unix socket starts the helper, and hands it that socket. An abstract socket has
no file to clean up or to lock, and belongs to one network namespace, as loopback does.
"""

import contextlib
import errno
import hashlib
import os
import secrets
import socket
import struct
import sys
import time
from collections.abc import Callable

_CONNECT_S = 10.0

Start = Callable[[int], object]
"""Starts the helper, given the descriptor of the listening socket."""


class Rendezvous:
    """Processes meet if they have the same ``purpose`` and Python, in one Slurm job or container."""

    def __init__(self, purpose: object) -> None:
        namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("mnt", "pid")]
        sharers = (os.getuid(), os.environ.get("SLURM_JOB_ID"), namespaces, sys.executable, purpose)
        self._name = "\0raycompile-" + hashlib.sha256(repr(sharers).encode()).hexdigest()[:24]

    def connect(self, start: Start) -> socket.socket:
        deadline = time.monotonic() + _CONNECT_S
        while True:
            if time.monotonic() > deadline:  # The socket's holder accepts no connections: use a new name.
                self._name += secrets.token_hex(4)
            self.start_if_first(start)
            connection = socket.socket(socket.AF_UNIX)
            connection.setblocking(False)
            try:
                connection.connect(self._name)
            except (ConnectionError, BlockingIOError):  # Not yet listening, just closed, or swamped.
                time.sleep(0.05)
            else:
                connection.setblocking(True)
                if is_same_user(connection):
                    return connection
                self._name += secrets.token_hex(4)  # Another user has taken the name.
            connection.close()

    def start_if_first(self, start: Start) -> None:
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self._name)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                listener.listen(socket.SOMAXCONN)
                start(listener.fileno())

    def knock(self) -> bool:
        """Connect and leave. Returns whether there is a helper."""
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            connection.connect(self._name)
            return True
        return False


def is_same_user(connection: socket.socket) -> bool:
    _pid, uid, _gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(uid == os.getuid())
