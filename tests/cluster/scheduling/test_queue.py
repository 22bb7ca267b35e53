"""The real queue logic, with no Ray around it."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from raycompile.cluster.scheduling.queue import MAX_TRIES, Pool, Queue
from raycompile.jobs.archive import Destination
from raycompile.jobs.job import CppBuild, Job, Outcome, Verdict
from raycompile.jobs.places import Places
from raycompile.jobs.protocol import Finished, Priority, Submit
from raycompile.jobs.toolchain import Toolchain

TOOLCHAIN = Toolchain("cpp", (), (), Places.here())
POOL = Pool("")


class Harness:
    def __init__(self, clients="ab"):
        self.finished = []
        self.queue = Queue(self._notify)
        self.keys = []
        for client in clients:
            self.queue.add_client(client, "")

    def _notify(self, client, notice):
        if isinstance(notice, Finished):
            self.finished.append(notice)

    def ask(self, client, key, priority=Priority.NEEDED, timeout_s=10, max_workers=64):
        """Keys in capitals can be built together."""
        job = Job(key, key, TOOLCHAIN, CppBuild({}, ()), batch="alike" if key.isupper() else "")
        self.queue.submit(
            client, Submit(len(self.keys), job, Destination(""), priority, timeout_s, max_workers)
        )
        self.keys.append(key)
        return len(self.keys) - 1

    def end(self, worker, verdict=Verdict.BUILT):
        jobs = len(self.queue._runs[worker].entries)
        self.queue.finish(worker, [Outcome(verdict, "host")] * jobs)

    def order_of_builds(self):
        self.queue.add_worker(0, POOL, "node")
        keys = []
        while assignments := self.queue.assign():
            keys.append("".join(job.key for job in assignments[0].jobs))
            self.end(0)
        return keys


@pytest.fixture
def bench():
    return Harness()


def test_awaited_jobs_go_first_and_speculative_ones_last(bench):
    bench.ask("a", "speculative", Priority.SPECULATIVE)
    bench.ask("a", "needed")
    bench.queue.promote("b", bench.ask("b", "awaited", Priority.SPECULATIVE), Priority.AWAITED)
    assert bench.order_of_builds() == ["awaited", "needed", "speculative"]


def test_clients_take_turns(bench):
    for key in ("a1", "a2", "a3", "b1", "b2"):
        bench.ask(key[0], key)
    assert bench.order_of_builds() == ["a1", "b1", "a2", "b2", "a3"]


def test_identical_jobs_are_one_build_which_outlives_its_first_asker(bench):
    for client in "abb":
        bench.ask(client, "same")
    bench.queue.drop_client("a")
    assert bench.order_of_builds() == ["same"]
    assert [notice.joined for notice in bench.finished] == [False, True]


def test_an_asker_that_joins_late_hears_the_questions_and_each_is_answered_once(bench):
    first, told = bench.ask("a", "graph"), []
    assert bench.queue.worker_to_answer("a", first, "timing") is None
    bench.queue.add_worker(7, POOL, "node")
    bench.queue.assign()
    bench.queue.report(7, (b"question",))
    bench.queue._notify = lambda client, notice: told.append((client, getattr(notice, "parts", None)))
    late = bench.ask("b", "graph")
    assert ("b", (b"question",)) in told
    assert bench.queue.worker_to_answer("b", late, "timing") == 7
    assert bench.queue.worker_to_answer("a", first, "timing") is None

    bench.queue.remove_worker(7, Outcome(Verdict.LOST, "host"))
    bench.queue.add_worker(8, POOL, "node")
    bench.queue.assign()
    assert bench.queue.worker_to_answer("a", first, "timing") == 8


def test_max_workers_caps_a_client(bench):
    for worker in range(4):
        bench.queue.add_worker(worker, POOL, "node")
        bench.ask("a", str(worker), max_workers=2)
    assert len(bench.queue.assign()) == 2


@pytest.mark.parametrize(("workers", "sizes"), [(1, [5]), (2, [3, 2]), (5, [1] * 5)])
def test_kernels_are_batched_only_when_they_outnumber_free_workers(bench, workers, sizes):
    for worker in range(workers):
        bench.queue.add_worker(worker, POOL, "node")
    for key in "ABCDE":
        bench.ask("a", key)
    assert [len(assignment.jobs) for assignment in bench.queue.assign()] == sizes


@pytest.mark.parametrize("verdict", [Verdict.REJECTED, Verdict.CRASHED, Verdict.TIMED_OUT])
def test_the_jobs_of_a_batch_that_fails_go_alone(bench, verdict):
    for key in "AbC":
        bench.ask("a", key)
    bench.queue.add_worker(1, POOL, "node")
    assert [job.key for job in bench.queue.assign()[0].jobs] == ["A", "C"]
    bench.queue.remove_worker(1, Outcome(verdict, "host"))
    assert (len(bench.finished), bench.order_of_builds()) == (0, ["b", "A", "C"])


def test_a_large_fleet_gets_several_jobs_a_call_each_with_its_own_outcome(bench):
    for worker in range(300):
        bench.queue.add_worker(worker, POOL, "node")
    for number in range(1500):
        bench.ask("a", f"job{number}", max_workers=300)
    first, *others = bench.queue.assign()
    # Batches shrink as the queue does, but not to single jobs.
    assert [len(assignment.jobs) for assignment in (first, *others)] == [3] * 100 + [2] * 200
    verdicts = [Verdict.BUILT, Verdict.REJECTED, Verdict.BUILT]
    bench.queue.finish(first.worker, [Outcome(verdict, "host") for verdict in verdicts], "files")
    ends = [(notice.ticket, notice.archive, notice.position) for notice in bench.finished]
    assert ends == [(0, "files", 0), (1, None, 1), (2, "files", 2)]


def test_a_crashed_job_is_tried_on_another_node(bench):
    bench.queue.add_worker(0, POOL, "first")
    bench.ask("a", "job")
    bench.queue.assign()
    bench.queue.add_worker(1, POOL, "first")
    bench.queue.add_worker(2, POOL, "second")
    bench.end(0, Verdict.CRASHED)
    assert [assignment.worker for assignment in bench.queue.assign()] == [2]


def test_lost_nodes_are_not_charged_as_crashes(bench):
    bench.ask("a", "job")
    for worker in range(MAX_TRIES[Verdict.CRASHED] + 1):
        bench.queue.add_worker(worker, POOL, f"node{worker}")
        assert bench.queue.assign()
        bench.queue.remove_worker(worker, Outcome(Verdict.LOST, "host"))
    assert bench.finished == []


def test_one_clients_short_timeout_does_not_fail_another(bench):
    hasty, patient = bench.ask("a", "job", timeout_s=1), bench.ask("b", "job", timeout_s=100)
    bench.queue.add_worker(0, POOL, "node")
    for timeout_s, verdict in ((1, Verdict.TIMED_OUT), (100, Verdict.BUILT)):
        assert [assignment.timeout_s for assignment in bench.queue.assign()] == [timeout_s]
        bench.end(0, verdict)
    ends = [(notice.ticket, notice.outcome.verdict) for notice in bench.finished]
    assert ends == [(hasty, Verdict.TIMED_OUT), (patient, Verdict.BUILT)]


class AnyHistory(RuleBasedStateMachine):
    """Every ticket ends exactly once, unless withdrawn first, and no key is on two live workers."""

    def __init__(self):
        super().__init__()
        self.bench = Harness("abc")
        self.queue = self.bench.queue
        self.owners = {}
        self.withdrawn = set()
        self.workers = {}
        self.hired = 0

    def open_tickets(self):
        return sorted(self.owners.keys() - self.withdrawn - {notice.ticket for notice in self.bench.finished})

    def busy(self):
        return [worker for worker, keys in self.workers.items() if keys]

    @rule(
        client=st.sampled_from("abc"),
        key=st.sampled_from("uvWXYZ"),
        priority=st.sampled_from(Priority),
        timeout_s=st.sampled_from([1, 9]),
        max_workers=st.sampled_from([1, 64]),
    )
    def ask(self, client, **how):
        self.owners[self.bench.ask(client, **how)] = client

    @precondition(lambda self: self.owners)
    @rule(data=st.data(), priority=st.none() | st.sampled_from(Priority))
    def cancel_or_promote(self, data, priority):
        ticket = data.draw(st.sampled_from(sorted(self.owners)))  # It may have ended: messages cross.
        if priority is None:
            self.withdrawn |= {ticket} & set(self.open_tickets())
            self.queue.cancel(self.owners[ticket], ticket)
        else:
            self.queue.promote(self.owners[ticket], ticket, priority)

    @rule(client=st.sampled_from("abc"))
    def client_dies_and_returns(self, client):
        self.withdrawn |= {ticket for ticket in self.open_tickets() if self.owners[ticket] == client}
        self.queue.drop_client(client)
        self.queue.add_client(client, "")

    @rule(node=st.sampled_from(["n1", "n2"]))
    def worker_arrives(self, node):
        self.hired += 1
        self.workers[self.hired] = None
        self.queue.add_worker(self.hired, POOL, node)

    @precondition(lambda self: self.workers)
    @rule(data=st.data(), verdict=st.sampled_from(list(MAX_TRIES)))
    def worker_dies(self, data, verdict):
        del self.workers[worker := data.draw(st.sampled_from(sorted(self.workers)))]
        self.queue.remove_worker(worker, Outcome(verdict, "host"))

    @precondition(lambda self: self.busy())
    @rule(data=st.data(), verdict=st.sampled_from(Verdict))
    def build_ends(self, data, verdict):
        self.workers[worker := data.draw(st.sampled_from(self.busy()))] = None
        self.bench.end(worker, verdict)

    @invariant()
    def no_key_is_built_twice_at_a_time(self):
        for worker, jobs, _ in self.queue.assign():
            assert self.workers[worker] is None
            self.workers[worker] = []
            for job in jobs:
                assert not any(job.key in keys for keys in self.workers.values() if keys)
                assert job.key in {self.bench.keys[ticket] for ticket in self.open_tickets()}
                self.workers[worker].append(job.key)

    def teardown(self):
        self.worker_arrives("sound")
        self.no_key_is_built_twice_at_a_time()
        while busy := self.busy():
            self.workers[busy[0]] = None
            self.bench.end(busy[0])
            self.no_key_is_built_twice_at_a_time()
        ends = Counter(notice.ticket for notice in self.bench.finished)
        assert ends == Counter(self.owners.keys() - self.withdrawn)
        assert not self.queue.queued()
        assert not self.queue.running()


TestAnyHistory = AnyHistory.TestCase
TestAnyHistory.settings = settings(max_examples=150, stateful_step_count=60)
