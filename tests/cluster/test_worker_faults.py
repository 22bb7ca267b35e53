"""Workers that die, hang or fail, on a cluster that stays up."""

import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import psutil
import pytest

import raycompile
from raycompile.client.ticket import BuildInProcessError, RejectedKernelError
from raycompile.jobs.job import MAX_JOB_BYTES
from tests.support.cluster import eventually, is_alive, send
from tests.support.tiny_jobs import HANG, SEGFAULT, answer, on_nodes

WITH_FALLBACK = {"fallback": True, "worker_wait_s": 60}


@pytest.fixture(autouse=True)
def _on_shared_cluster(tiny_jobs, cluster):
    tiny_jobs.address = cluster.address


@pytest.mark.parametrize("fault", [SEGFAULT, "kill -KILL $PPID; sleep 60"])
def test_a_crash_costs_one_retry_and_harms_no_other_job(tiny_jobs, fault):
    builds = [
        tiny_jobs.submit(0, tiny_jobs.first_time(fault)),
        *(tiny_jobs.submit(n, "sleep 0.2") for n in range(1, 6)),
    ]
    assert list(map(answer, builds)) == list(range(6))
    stats = raycompile.stats()
    assert (stats.compiled_remote, stats.compiled_local, stats.retries) == (6, 0, 1)
    assert sorted(run.number for run in tiny_jobs.runs()) == [0, 0, 1, 2, 3, 4, 5]


def test_a_killed_actor_is_replaced_and_takes_its_compiler_along(tiny_jobs):
    build = tiny_jobs.submit(7, tiny_jobs.first_time(HANG))
    run = tiny_jobs.running(7)
    compiler = psutil.Process(run.compiler)
    send([psutil.Process(run.builder).parent()], signal.SIGKILL)
    assert answer(build) == 7
    assert (raycompile.stats().compiled_remote, raycompile.stats().retries) == (1, 1)
    eventually(lambda: not is_alive(compiler), 10)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (SEGFAULT, "worker_crashed"),
        (HANG, "worker_timed_out"),
        ('set -- "$@" -o /dev/full', "worker_failed"),
    ],
)
def test_what_fails_only_on_the_cluster_is_built_here(tiny_jobs, warnings_given, fault, reason):
    assert answer(tiny_jobs.submit(7, on_nodes(fault), compile_timeout_s=3, **WITH_FALLBACK)) == 7
    stats = raycompile.stats()
    assert (stats.compiled_remote, stats.compiled_local, stats.fallback_reasons) == (0, 1, {reason: 1})
    (warning,) = warnings_given()
    assert "built kernel_7 here" in warning


def test_a_kernel_that_kills_every_worker_is_reported_and_can_be_replayed(tiny_jobs):
    fault = f"[ -e {tiny_jobs.folder}/gate ] || {{ {SEGFAULT}; }}"
    with pytest.raises(BrokenProcessPool) as raised:
        tiny_jobs.submit(7, fault, **WITH_FALLBACK).result(120)
    message = str(raised.value)
    for part in (
        "kernel_7",
        os.uname().nodename,
        "last words",
        "signal 11",
        "TORCHINDUCTOR_COMPILE_THREADS=1",
    ):
        assert part in message
    assert "return 7" in Path(re.search(r"saved as (.*)", message)[1]).read_text()
    assert [run.node == "here" for run in tiny_jobs.runs()] == [False, False, False, True]
    assert os.getpid() not in {run.builder for run in tiny_jobs.runs()}
    assert (raycompile.stats().retries, raycompile.stats().compiled_local) == (2, 0)

    arguments = shlex.split(re.search(r"raycompile (replay .*)", message)[1])
    replay = [sys.executable, "-c", "from raycompile.cli import main; main()", *arguments]
    assert subprocess.run(replay, capture_output=True).returncode == -signal.SIGSEGV
    tiny_jobs.open_gate()
    assert "Built kernel_7" in subprocess.run(replay, capture_output=True, text=True, check=True).stdout


def test_a_compile_error_goes_to_one_worker(tiny_jobs):
    with pytest.raises(RejectedKernelError, match=r"error: .*nonsense"):
        tiny_jobs.submit(7, extra="nonsense x;").result(120)
    assert (len(tiny_jobs.runs()), raycompile.stats().retries) == (1, 0)


def test_a_hung_build_is_killed_and_the_error_names_the_setting(tiny_jobs):
    build = tiny_jobs.submit(7, HANG, compile_timeout_s=2)
    run = tiny_jobs.running(7)
    processes = [psutil.Process(run.compiler), psutil.Process(run.builder)]
    with pytest.raises(raycompile.CompileTimeoutError, match=r"kernel_7.*compile_timeout_s=2"):
        build.result(120)
    eventually(lambda: not any(map(is_alive, processes)), 10)
    assert raycompile.stats().timeouts == 1
    assert answer(tiny_jobs.submit(8)) == 8


@pytest.mark.slow
def test_time_in_the_queue_does_not_count(tiny_jobs):
    builds = [tiny_jobs.submit(number, "sleep 1", compile_timeout_s=4, max_workers=1) for number in range(6)]
    assert list(map(answer, builds)) == list(range(6))
    assert raycompile.stats().timeouts == 0


def test_a_job_past_the_size_limit_is_refused_or_built_here(tiny_jobs):
    padding = "//" + "x" * MAX_JOB_BYTES
    with pytest.raises(raycompile.ClusterUnavailableError, match=f"at most {MAX_JOB_BYTES:,}"):
        tiny_jobs.submit(7, extra=padding).result(10)
    assert answer(tiny_jobs.submit(7, extra=padding, fallback=True)) == 7
    assert raycompile.stats().fallback_reasons == {"job_too_large": 1}


def test_past_the_longest_queue_the_client_holds_jobs_back(tiny_jobs, monkeypatch):
    monkeypatch.setattr("raycompile.client.open_tickets.MAX_SENT", 1)
    builds = [tiny_jobs.submit(0, tiny_jobs.at_gate), *(tiny_jobs.submit(number) for number in range(1, 4))]
    tiny_jobs.running(0)
    with pytest.raises(TimeoutError):
        eventually(lambda: len(tiny_jobs.runs()) > 1, 3)
    tiny_jobs.open_gate()
    assert list(map(answer, builds)) == [0, 1, 2, 3]


@pytest.mark.slow
def test_shutdown_ends_every_future(tiny_jobs):
    strict, lenient = tiny_jobs.submit(1, HANG), tiny_jobs.submit(2, HANG, **WITH_FALLBACK)
    tiny_jobs.running(1)
    raycompile.shutdown()
    assert isinstance(strict.exception(5), raycompile.ClusterUnavailableError)
    assert isinstance(lenient.exception(5), BuildInProcessError)
    assert answer(tiny_jobs.submit(3)) == 3
