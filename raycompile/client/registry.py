"""This process's clients: one for each cluster that it has used."""

import atexit
import concurrent.futures
import os
import threading
from collections import defaultdict
from dataclasses import replace

from raycompile.client.client import Client
from raycompile.jobs.protocol import ClusterSpec
from raycompile.jobs.questions import Put
from raycompile.report import activity, closing_summary
from raycompile.report.store_use import store_use
from raycompile.store import notes

_LIST_S = 5.0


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


def list_entries_of_jobs() -> None:
    """Tell the store which entries each job has used since the last call, for ``cache export --job``."""
    by_job = defaultdict(list)
    for cluster, store, name in store_use.take_unlisted():
        by_job[cluster, store, store.job].append(name)
    answers = [
        client_for(cluster).call(Put(replace(store, job=""), *notes.job_list(job, names), replace=False))
        for (cluster, store, job), names in by_job.items()
    ]
    concurrent.futures.wait(answers, _LIST_S)


def close_all(wait_s: float = 10.0) -> None:
    list_entries_of_jobs()
    with _registry.lock:
        clients, _registry.clients = _registry.clients, {}
    for client in clients.values():
        client.close(wait_s)


# A forked child lacks the clients' threads. Helpers die with this process, so exit need not wait for them.
os.register_at_fork(after_in_child=_registry.forget)
atexit.register(close_all, wait_s=0.05)
atexit.register(closing_summary.print_if_command)
activity.after_each_compile.append(list_entries_of_jobs)  # A worker may end without an orderly exit.
