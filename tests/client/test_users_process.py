"""Whatever the user's process does, its builds go on or are cleared away."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import raycompile
from tests.support.cluster import eventually, is_alive
from tests.support.tiny_jobs import answer


@pytest.fixture(autouse=True)
def _on_shared_cluster(tiny_jobs, cluster):
    tiny_jobs.address = cluster.address


def run(tiny_jobs, script):
    subprocess.run(tiny_jobs.script(script), check=True, timeout=120)


def test_importing_and_building_load_neither_torch_nor_ray(tiny_jobs):
    script = """
import threading
assert threading.active_count() == 1 and not psutil.Process().children()
assert answer(tiny_jobs.submit(1)) == 1
assert not {"torch", "ray", "triton"} & sys.modules.keys()
"""
    run(tiny_jobs, script)


def test_a_forked_child_builds_on_its_own_and_leaves_its_parents_jobs_alone(tiny_jobs):
    script = """
pending = tiny_jobs.submit(1, tiny_jobs.at_gate)
tiny_jobs.running(1)
if (child := os.fork()) == 0:
    tiny_jobs.open_gate()
    sys.exit(answer(tiny_jobs.submit(2)) - 2 + raycompile.stats().compiled_remote - 1)
assert os.waitpid(child, 0)[1] == 0
assert (answer(pending), answer(tiny_jobs.submit(3)), raycompile.stats().retries) == (1, 3, 0)
"""
    run(tiny_jobs, script)


def test_many_threads(tiny_jobs):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda number: answer(tiny_jobs.submit(number)), range(24))) == list(
            range(24)
        )
    assert raycompile.stats().compiled_remote == 24


def test_its_own_ray_init_may_come_before_or_after(tiny_jobs):
    script = """
import ray
assert answer(tiny_jobs.submit(1)) == 1
ray.init(tiny_jobs.address)
assert answer(tiny_jobs.submit(2, address=None)) == 2
assert ray.get(ray.remote(num_cpus=0)(lambda: 5).remote()) == 5
ray.shutdown()
assert answer(tiny_jobs.submit(3, address=None)) == 3
"""
    run(tiny_jobs, script)
    assert len({run.node for run in tiny_jobs.runs()}) == 1


@pytest.mark.parametrize("how", [None, signal.SIGINT, signal.SIGKILL], ids=["exit", "ctrl_c", "kill"])
def test_when_it_goes_its_jobs_go_unless_another_waits_for_them(tiny_jobs, how):
    script = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
builds = [tiny_jobs.submit(number, tiny_jobs.at_gate, max_workers=1) for number in range(4)]
input()
"""
    with subprocess.Popen(tiny_jobs.script(script), stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as user:
        tiny_jobs.running(0)
        shared = tiny_jobs.submit(3, tiny_jobs.at_gate)
        helpers = psutil.Process(user.pid).children(recursive=True)
        if how:
            user.send_signal(how)
        user.communicate(b"" if how else b"\n", timeout=30)  # With its jobs still pending.
    assert helpers
    eventually(lambda: not any(map(is_alive, helpers)), 10)
    tiny_jobs.open_gate()
    assert (answer(shared), answer(tiny_jobs.submit(4))) == (3, 4)
    assert sorted(run.number for run in tiny_jobs.runs()) == [0, 3, 4]


def test_two_processes_share_one_build(tiny_jobs):
    script = """
build = tiny_jobs.submit(1, tiny_jobs.at_gate)
answer(tiny_jobs.submit(2))
tiny_jobs.open_gate()
assert (answer(build), raycompile.stats().deduplicated) == (1, 1)
"""
    build = tiny_jobs.submit(1, tiny_jobs.at_gate)
    tiny_jobs.running(1)
    run(tiny_jobs, script)
    assert (answer(build), len(tiny_jobs.runs(1))) == (1, 1)
