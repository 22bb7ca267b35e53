"""Whatever the user's process does, its builds go on or are cleared away."""

import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import raycompile
from tests.support.cluster import eventually, is_alive
from tests.support.shop import answer


@pytest.fixture(autouse=True)
def _on_shared_cluster(shop, cluster):
    shop.address = cluster.address


def run(shop, script):
    subprocess.run(shop.script(script), check=True, timeout=120)


def test_importing_and_building_load_neither_torch_nor_ray(shop):
    script = """
import threading
assert threading.active_count() == 1 and not psutil.Process().children()
assert answer(shop.submit(1)) == 1
assert not {"torch", "ray", "triton"} & sys.modules.keys()
"""
    run(shop, script)


def test_a_forked_child_builds_on_its_own_and_leaves_its_parents_jobs_alone(shop):
    script = """
pending = shop.submit(1, shop.at_gate)
shop.running(1)
if (child := os.fork()) == 0:
    shop.open_gate()
    sys.exit(answer(shop.submit(2)) - 2 + raycompile.stats().compiled_remote - 1)
assert os.waitpid(child, 0)[1] == 0
assert (answer(pending), answer(shop.submit(3)), raycompile.stats().retries) == (1, 3, 0)
"""
    run(shop, script)


def test_many_threads(shop):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda number: answer(shop.submit(number)), range(24))) == list(range(24))
    assert raycompile.stats().compiled_remote == 24


def test_its_own_ray_init_may_come_before_or_after(shop):
    script = """
import ray
assert answer(shop.submit(1)) == 1
ray.init(shop.address)
assert answer(shop.submit(2, address=None)) == 2
assert ray.get(ray.remote(num_cpus=0)(lambda: 5).remote()) == 5
ray.shutdown()
assert answer(shop.submit(3, address=None)) == 3
"""
    run(shop, script)
    assert len({run.node for run in shop.runs()}) == 1


@pytest.mark.parametrize("how", [None, signal.SIGINT, signal.SIGKILL], ids=["exit", "ctrl_c", "kill"])
def test_when_it_goes_its_jobs_go_unless_another_waits_for_them(shop, how):
    script = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
builds = [shop.submit(number, shop.at_gate, max_workers=1) for number in range(4)]
input()
"""
    with subprocess.Popen(shop.script(script), stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as user:
        shop.running(0)
        shared = shop.submit(3, shop.at_gate)
        helpers = psutil.Process(user.pid).children(recursive=True)
        if how:
            user.send_signal(how)
        user.communicate(b"" if how else b"\n", timeout=30)  # With its jobs still pending.
    assert helpers
    eventually(lambda: not any(map(is_alive, helpers)), 10)
    shop.open_gate()
    assert (answer(shared), answer(shop.submit(4))) == (3, 4)
    assert sorted(run.number for run in shop.runs()) == [0, 3, 4]


def test_two_processes_share_one_build(shop):
    script = """
build = shop.submit(1, shop.at_gate)
answer(shop.submit(2))
shop.open_gate()
assert (answer(build), raycompile.stats().deduplicated) == (1, 1)
"""
    build = shop.submit(1, shop.at_gate)
    shop.running(1)
    run(shop, script)
    assert (answer(build), len(shop.runs(1))) == (1, 1)
