"""The waits of a sidecar and of the coordinator end."""

import asyncio
import os
import socket
import subprocess

from raycompile.cluster.coordinator import tuning_service
from raycompile.jobs.questions import Claim
from raycompile.system import rendezvous
from raycompile.system.clock import AwakeClock


def run_as_driver(tiny_jobs, cluster, body):
    start = f"import pytest, ray; ray.init({cluster.address!r})\n"
    subprocess.run(tiny_jobs.script(start + body), check=True, timeout=60)


def test_a_slow_result_arrives_and_one_that_never_comes_fails(tiny_jobs, cluster):
    body = """
from raycompile.cluster.sidecar import results
from raycompile.jobs import archive
from raycompile.jobs.job import Outcome, Verdict
from raycompile.jobs.protocol import Submit
from raycompile.jobs.protocol import Finished
from raycompile.jobs.protocol import Requeued

notices, sent_again = [], []
under_test = results.Results(None, notices.extend, sent_again.append)

def fetch_twice(ticket, files):
    request = tiny_jobs.request(tiny_jobs.job(ticket))
    under_test.expect(Submit(ticket, request.job, request.destination, request.priority, 60, 1))
    for _ in range(2):
        under_test.install(Finished(ticket, Outcome(Verdict.BUILT, "node"), archive=files))
    first, second = notices[-2:]
    assert (first, sent_again[-1].ticket) == (Requeued(ticket), ticket)
    return second.outcome.verdict

packed = archive.pack({"k.so": b""})
slow = ray.remote(num_cpus=0)(lambda seconds: time.sleep(seconds) or [packed])
results._FETCH_S = 0.1, 50
assert fetch_twice(1, slow.remote(1)) is Verdict.BUILT
results._FETCH_S = 0.1, 0.2
assert fetch_twice(2, slow.remote(600)) is Verdict.LOST
"""
    run_as_driver(tiny_jobs, cluster, body)


def test_joining_spares_a_coordinator_that_starts_slowly_and_gives_up_on_frozen_ones(tiny_jobs, cluster):
    body = """
from raycompile.cluster.sidecar import connect

@ray.remote(num_cpus=0)
class Coordinator:
    def __init__(self, start_s, join_s):
        time.sleep(start_s)
        self.join_s = join_s
    def join(self, *_):
        time.sleep(self.join_s)

def join(*coordinators):
    connection = object.__new__(connect.Connection)
    connection.client, connection._coordinator = "rank", iter(coordinators).__next__
    return connection._join(None, "node", False)

connect._STUCK_S = 2
assert join(slow := Coordinator.remote(2, 0.5)) is slow
connect._STUCK_S, connect._MOST_COORDINATORS = 0.2, 2
with pytest.raises(connect.NoClusterError, match="froze 2 times"):
    join(Coordinator.remote(0, 600), Coordinator.remote(0, 600))
"""
    run_as_driver(tiny_jobs, cluster, body)


def test_a_claim_stops_waiting_for_an_owner_that_never_decides(monkeypatch):
    monkeypatch.setattr(tuning_service, "LONGEST_CLAIM_S", 0.1)
    monkeypatch.setattr(tuning_service, "_RECHECK_S", 0.02)

    async def claim_twice():
        coordinator = tuning_service.TuningService(AwakeClock())
        for client in ("owner", "other"):
            coordinator.heard_from(client)
            assert await asyncio.wait_for(coordinator.answer(client, "{}", "", Claim("key")), 10) is None

    asyncio.run(claim_twice())


def test_a_shared_helpers_name_that_lets_nobody_in_is_given_up(monkeypatch):
    monkeypatch.setattr(rendezvous, "_CONNECT_S", 0.1)
    started = []
    place = rendezvous.Rendezvous(id(started))
    with socket.socket(socket.AF_UNIX) as holder:
        holder.bind(place._name)
        connection = place.connect(lambda fd: started.append(socket.socket(fileno=os.dup(fd))))
        with connection, started[0] as listener:
            assert listener.getsockname() != holder.getsockname()
