"""This process's clients: one for each cluster that it has used."""

import atexit
import os
import threading

from raycompile.client.client import Client
from raycompile.jobs.protocol import ClusterSpec
from raycompile.report import closing_summary


class _Registry:
    """The clients to close at exit."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.clients: dict[ClusterSpec, Client] = {}


_registry = _Registry()


def client_for(cluster: ClusterSpec) -> Client:
    with _registry.lock:
        client = _registry.clients.get(cluster)
        if client is None or client.is_closed:
            client = _registry.clients[cluster] = Client(cluster)
        return client


def close_all(wait_s: float = 10.0) -> None:
    with _registry.lock:
        clients, _registry.clients = _registry.clients, {}
    for client in clients.values():
        client.close(wait_s)


# A forked child lacks the clients' threads. Helpers die with this process, so exit need not wait for them.
os.register_at_fork(after_in_child=_registry.forget)
atexit.register(close_all, wait_s=0.05)
atexit.register(closing_summary.print_if_command)
