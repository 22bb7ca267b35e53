"""Which cluster to use. This runs before Ray is imported, since Ray reads its environment on import."""

import os
import socket
from pathlib import Path

from raycompile.jobs.protocol import Hello
from raycompile.system.redaction import redact

_CONNECT_TIMEOUT_S = 5.0
_NOT_STARTED = "no cluster was started on this machine"


class NoClusterError(Exception):
    """No cluster could be found, started or joined."""


def find(hello: Hello) -> str | None:
    """The address of a cluster that is listening, or None for a private instance."""
    address = hello.cluster.address
    if address in (None, "auto"):
        address = hello.own_cluster or os.environ.get("RAY_ADDRESS", "").strip() or address
    if address == "local":
        return None
    if address not in (None, "auto"):
        assert address is not None
        _check_listening(address)
        return address
    try:
        return _started_here()
    except NoClusterError:
        if address == "auto":
            raise
        return None


def _started_here() -> str:
    """Where ``ray start`` left its address. Ray's own "auto" would also pick up other users' instances."""
    temp = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    path = Path(temp, "ray", "ray_current_cluster")
    try:
        # Anyone may write to that folder, and a cluster can run code in the processes that join it.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), errors="replace") as file:
            if os.fstat(file.fileno()).st_uid != os.getuid():
                raise NoClusterError(f"{_NOT_STARTED} by you: {path} belongs to another user")
            address = file.read().strip()
    except OSError:
        raise NoClusterError(f"{_NOT_STARTED} with `ray start`") from None
    _check_listening(address)
    return address


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal():
        raise NoClusterError(f"the address {redact(address)!r} is not host:port or ray://host:port")
    return host.strip("[]"), int(port)


def _check_listening(address: str) -> None:
    """Raise unless the address accepts connections. Ray would retry a dead one for 15 minutes."""
    shown = redact(address)
    if address.startswith(("http://", "https://")):
        raise NoClusterError(f"{shown} is the address of a dashboard; give host:port or ray://host:port")
    try:
        socket.create_connection(host_and_port(address), _CONNECT_TIMEOUT_S).close()
    except (OSError, OverflowError) as error:
        raise NoClusterError(f"nothing answers at {shown} ({error})") from None
