"""The process that graph jobs are forked from. Its handler here is C++'s, which starts at once."""

import contextlib
import signal
import uuid

import psutil
import pytest

from raycompile.system.processes import Guard, Helper
from raycompile.workers import template
from raycompile.workers.template import Template
from tests.support.cluster import eventually


@pytest.fixture
def connect(tiny_jobs):
    """Returns a function that makes one more user of this test's template."""
    node, users = uuid.uuid4().hex, []

    def connect():
        users.append(Template(tiny_jobs.toolchain, node))
        users[-1].wait_until_ready()
        return users[-1]

    yield connect
    for user in users:
        user.close()


def process_of(user):
    with contextlib.closing(Helper(user.start_worker)) as worker:
        return psutil.Process(worker.process.pid).parent()


def test_it_is_shared_outlives_its_parent_and_ends_after_its_last_user(connect):
    first, second = connect(), connect()
    shared = process_of(first)
    shared.parent().kill()
    first.close()
    assert process_of(second) == shared
    second.close()
    eventually(lambda: not shared.is_running() or shared.status() == psutil.STATUS_ZOMBIE)


def test_it_says_how_a_fork_ended(connect):
    with contextlib.closing(Helper(connect().start_worker)) as worker:
        psutil.Process(worker.process.pid).terminate()
        assert worker.end(grace_s=10) == -signal.SIGTERM


def test_a_late_answer_is_not_taken_for_a_process_id(connect, monkeypatch):
    monkeypatch.setattr(template, "_ANSWER_S", 0.5)
    shared = process_of(user := connect())
    worker = Helper(user.start_worker)
    shared.suspend()
    try:
        worker.connection.hang_up()
        worker.close()
    finally:
        shared.resume()
    assert user.has_exited()
    with pytest.raises(ChildProcessError):
        Helper(user.start_worker)


def test_no_guard_is_made_for_a_group_that_would_mean_every_process(tmp_path, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(ProcessLookupError):
        Guard(1, str(tmp_path))
