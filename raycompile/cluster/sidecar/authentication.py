"""Keeps a process off a cluster that anyone on the network can use.

Our own token proves nothing, since some versions of Ray let a client with one into a cluster that checks
none. So a child process makes one request with no token, and the cluster must refuse it. It takes a process
of its own because Ray reads ``RAY_AUTH_MODE`` only once.
"""

import contextlib
import ipaddress
import os
import signal
import socket
from multiprocessing.connection import Connection

from raycompile.cluster.sidecar.discovery import NoClusterError, host_and_port
from raycompile.jobs.protocol import Hello
from raycompile.system.processes import Helper, module_starter, tail

_LONGEST_LIFE_S = 60  # The sidecar gives up sooner, and then exits without ending the child.


def is_required(address: str, hello: Hello) -> bool:
    """Whether the cluster at ``address`` may be used only if it asks for a token."""
    # A cluster that the client's process is part of can run code in that process already.
    if hello.cluster.allow_unauthenticated or address == hello.own_cluster:
        return False
    found = socket.getaddrinfo(*host_and_port(address), type=socket.SOCK_STREAM)
    return not all(ipaddress.ip_address(ip).is_loopback for *_, (ip, *_) in found)


class Check:
    """Asks the cluster at ``address``, while the caller goes on."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._child = Helper(
            module_starter(__name__, {**os.environ, "RAY_AUTH_MODE": "disabled"}, runs_user_code=False)
        )
        self._child.connection.send(address)

    def wait(self) -> None:
        """Raise NoClusterError unless the cluster asks for a token."""
        with contextlib.closing(self._child):
            try:
                asks_for_token = self._child.connection.recv()
            except (EOFError, OSError):
                self._child.end(grace_s=1)
                why = tail(self._child.output).rpartition("\n")[2]
                raise NoClusterError(f"cannot join the cluster at {self._address}: {why}") from None
        if not asks_for_token:
            raise NoClusterError(
                f"the cluster at {self._address} has no authentication, so anyone who can reach it could run "
                "code in this process. Start it with RAY_AUTH_MODE=token, or set `allow_unauthenticated`"
            )


def _head_refuses(address: str) -> bool:
    from ray._raylet import GcsClient
    from ray.exceptions import AuthenticationError

    try:
        GcsClient(address=address)  # It asks for the cluster's id.
    except AuthenticationError:
        return True
    return False


def _client_server_refuses(address: str) -> bool:
    try:
        import grpc
    except ImportError:
        raise SystemExit("a ray:// address needs ray[client]") from None
    from ray._private.grpc_utils import init_grpc_channel
    from ray.core.generated import ray_client_pb2, ray_client_pb2_grpc

    with init_grpc_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        ping = ray_client_pb2.ClusterInfoRequest(type=ray_client_pb2.ClusterInfoType.PING)
        try:
            ray_client_pb2_grpc.RayletDriverStub(channel).ClusterInfo(ping)
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                return True
            raise SystemExit(error.details()) from None
    return False


def main(fd: int) -> None:
    """The child: say whether the cluster refuses a request that has no token."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_LIFE_S)
    sidecar = Connection(fd)
    address = sidecar.recv()
    refuses = _client_server_refuses if address.startswith("ray://") else _head_refuses
    sidecar.send(refuses(address.removeprefix("ray://")))
