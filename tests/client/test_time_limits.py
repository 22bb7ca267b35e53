"""Every wait of a client ends, even on a cluster that looks alive and does nothing."""

import signal

import pytest

import raycompile
from raycompile.client import calls, fallback, registry, sidecar_process
from raycompile.client.calls import NoAnswerError
from raycompile.jobs.protocol import ClusterSpec
from raycompile.jobs.questions import Claim, Publish, Put
from raycompile.jobs.store_spec import StoreSpec
from raycompile.store.store import Store
from tests.support.cluster import eventually, is_alive
from tests.support.tiny_jobs import answer, sidecars

# It says that every job has started and that all is well, and never answers anything.
IDLE_SIDECAR = """
from multiprocessing.connection import Connection
from raycompile.jobs.protocol import Started, Status, Submit

def main(fd):
    client = Connection(fd)
    client.recv()
    while True:
        asks = [it for it in (client.recv() if client.poll(0.1) else []) if isinstance(it, Submit)]
        client.send([Status(), *(Started(ask.ticket) for ask in asks)])
        if any(ask.job.name == "kernel_13" for ask in asks):
            return
"""

# As when Ray holds the interpreter lock: no thread of the sidecar runs, and only the alarm can end it.
STUCK_SIDECAR = """
import ctypes
from raycompile.cluster.sidecar import connect, discovery, main as sidecar
from raycompile.cluster.sidecar.main import main

connect._JOIN_S, sidecar._LEAVING_S = 1, 0.1
discovery.find = lambda hello: ctypes.PyDLL(None).sleep(60)
"""


@pytest.fixture
def use_sidecar(tiny_jobs, monkeypatch):
    def use(source):
        (tiny_jobs.folder / "other_sidecar.py").write_text(source)
        monkeypatch.syspath_prepend(tiny_jobs.folder)
        starter = sidecar_process.module_starter
        monkeypatch.setattr(
            sidecar_process, "module_starter", lambda _, env, **__: starter("other_sidecar", env)
        )

    return use


def test_a_job_that_starts_and_never_ends_is_built_here(tiny_jobs, use_sidecar, monkeypatch):
    use_sidecar(IDLE_SIDECAR)
    monkeypatch.setattr(fallback, "_DELIVERY_S", 0.1)
    monkeypatch.setattr(fallback, "_LONGEST_BUILD_S", 0.1)
    assert (
        answer(tiny_jobs.submit(1, fallback=True, worker_wait_s=60, compile_timeout_s=float("inf")), 30) == 1
    )
    assert raycompile.stats().fallback_reasons == {"result_overdue": 1}
    with pytest.raises(raycompile.ClusterUnavailableError, match="no result came"):
        tiny_jobs.submit(2, compile_timeout_s=0.1).result(30)


def test_a_job_that_always_loses_the_cluster_is_not_sent_for_ever(tiny_jobs, use_sidecar, monkeypatch):
    use_sidecar(IDLE_SIDECAR)
    monkeypatch.setattr(fallback, "_MOST_INTERRUPTIONS", 2)
    with pytest.raises(raycompile.ClusterUnavailableError, match="lost 2 times"):
        tiny_jobs.submit(13).result(30)


def test_a_question_that_is_never_answered_fails_and_the_next_does_not_wait(
    tiny_jobs, use_sidecar, monkeypatch
):
    use_sidecar(IDLE_SIDECAR)
    monkeypatch.setattr(calls, "_ANSWER_S", 0.2)
    client = registry.client_for(ClusterSpec())
    with pytest.raises(NoAnswerError, match="Publish request got no answer"):
        client.call(Publish("key", "value")).result(30)
    with pytest.raises(NoAnswerError, match="stopped answering"):
        client.call(Claim("key")).result(30)
    assert raycompile.stats().fallback_reasons == {"no_answer": 1}


def test_the_alarm_that_ends_a_stuck_sidecar_gives_the_cause(tiny_jobs, use_sidecar):
    use_sidecar(STUCK_SIDECAR)
    with pytest.raises(raycompile.ClusterUnavailableError, match="could not be looked up in 1 s"):
        tiny_jobs.submit(1).result(30)


def test_closing_sends_what_is_queued(tiny_jobs):
    spec = StoreSpec(str(tiny_jobs.folder / "store"), may_write=True, max_bytes=2**30)
    names = [spec.name("graphs", str(number)) for number in range(5)]
    client = registry.client_for(ClusterSpec("local"))
    for name in names:  # More than the socket holds before the sidecar has started.
        client.call(Put(spec, name, bytes(2**20), replace=False))
    raycompile.shutdown()
    assert [Store(spec.location).get(name) is not None for name in names] == [True] * 5


def test_closing_ends_a_frozen_sidecar_that_has_requests_queued(tiny_jobs, monkeypatch):
    monkeypatch.setattr(sidecar_process, "_EXIT_S", 0.2)
    connection = sidecar_process.SidecarProcess(ClusterSpec("local"), lambda *_: None)
    (sidecar,) = sidecars()
    sidecar.send_signal(signal.SIGSTOP)
    connection.send(bytes(2**22))
    connection.close()
    eventually(lambda: not is_alive(sidecar), 30)
