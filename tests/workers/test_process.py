import contextlib
import os
import signal

import psutil
import pytest
from filelock import FileLock

from raycompile.jobs.job import Verdict
from raycompile.workers import headers
from raycompile.workers.headers import evict
from raycompile.workers.process import Builder
from tests.support.cluster import named


@pytest.fixture
def builder(tiny_jobs):
    with contextlib.closing(Builder(tiny_jobs.toolchain)) as builder:
        yield builder


def test_a_child_that_has_grown_is_replaced(tiny_jobs, builder, monkeypatch):
    for number in range(4):
        if number == 2:
            monkeypatch.setattr("raycompile.workers.process._MAX_GROWTH_BYTES", -(2**30))
        assert builder.build(tiny_jobs.job(number), 120)[0].verdict is Verdict.BUILT
    first, second, third, fourth = (run.builder for run in tiny_jobs.runs())
    assert first == second == third != fourth


def test_a_child_that_died_while_idle_costs_no_job(tiny_jobs, builder):
    builder.prepare()
    (child,) = named(psutil.Process().children(), "raycompile.workers.main")
    child.kill()
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    assert builder.build(tiny_jobs.job(1), 60)[0].verdict is Verdict.BUILT


def test_a_frozen_child_times_out_on_a_job_too_large_for_the_socket(tiny_jobs, builder):
    builder.prepare()
    (child,) = named(psutil.Process().children(), "raycompile.workers.main")
    child.send_signal(signal.SIGSTOP)
    assert builder.build(tiny_jobs.job(1, extra=" " * 2**22), 0.1)[0].verdict is Verdict.TIMED_OUT


def test_a_header_that_stays_locked_is_included_plainly(tmp_path, monkeypatch):
    monkeypatch.setattr(headers, "_LOCK_WAIT_S", 0.1)
    precompiled = headers.precompiled("stddef.h", ["g++"], "key", tmp_path)
    with FileLock(precompiled.removesuffix(".h") + ".lock"):
        assert headers.precompiled("stddef.h", ["g++"], "key", tmp_path) == "stddef.h"


def test_the_least_recently_used_headers_go_first(tmp_path):
    for age, name in enumerate("abc"):
        (tmp_path / f"{name}.gch").write_bytes(bytes(10))
        os.utime(tmp_path / f"{name}.gch", (0, 100 - age))
    evict(tmp_path, 25)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.gch", "b.gch"]
