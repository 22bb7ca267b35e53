"""Parts of the cluster die or freeze, or it has no room."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import raycompile
from raycompile.jobs.protocol import Priority
from tests.support.cluster import CORES, eventually, is_alive, send, stalling_workers
from tests.support.tiny_jobs import HANG, answer, on_nodes, sidecars


def uses_the_cluster_again(tiny_jobs):
    before = raycompile.stats().compiled_remote
    numbers = iter(range(100, 10_000))

    def build_one():
        assert answer(tiny_jobs.submit(number := next(numbers), "sleep 0.5", fallback=True)) == number
        return raycompile.stats().compiled_remote > before

    return eventually(build_one, 90)


@pytest.mark.parametrize("victim", ["coordinator", "sidecar"])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.slow
def test_work_in_flight_is_sent_again(tiny_jobs, new_cluster, warnings_given, victim, how):
    tiny_jobs.address = (cluster := new_cluster(2)).address
    builds = [tiny_jobs.submit(number, tiny_jobs.at_gate, max_workers=2) for number in range(5)]
    tiny_jobs.running(0)
    (process,) = sidecars() if victim == "sidecar" else cluster.processes("ray::Coordinator")
    send([process], how)
    eventually(warnings_given)
    tiny_jobs.open_gate()
    assert list(map(answer, builds)) == list(range(5))
    stats = raycompile.stats()
    # A job may be joined to the one that the dead sidecar had asked for.
    assert (stats.compiled_remote + stats.deduplicated, stats.compiled_local) == (5, 0)
    assert stats.retries >= 5
    (warning,) = warnings_given()
    assert "lost the cluster" in warning


@pytest.mark.slow
def test_a_sidecar_that_is_stuck_inside_ray_does_not_outlive_its_owner_for_long(tiny_jobs, new_cluster):
    """A node lets its first driver in once its workers are up. Until then no thread of that driver runs."""
    (stalled := tiny_jobs.folder / "stalled").mkdir()
    tiny_jobs.address = (cluster := new_cluster(1, env=stalling_workers(stalled))).address
    script = tiny_jobs.script("tiny_jobs.submit(1); input()")
    with subprocess.Popen(script, stdin=-1, env=os.environ | cluster.client_env) as user:
        (sidecar,) = eventually(lambda: sidecars(user.pid))
        eventually(lambda: any(cluster.folder.glob(f"ray/*/logs/python-core-driver-*_{sidecar.pid}.log")))
        eventually(lambda: any(stalled.iterdir()))
        user.kill()
    try:
        eventually(lambda: not is_alive(sidecar), 30)
    finally:
        send([sidecar], signal.SIGKILL)


@pytest.mark.slow
def test_without_the_head_work_is_done_here_until_it_is_back(tiny_jobs, new_cluster, warnings_given):
    tiny_jobs.address = (cluster := new_cluster(2)).address
    together = f"until [ $(wc -l <{tiny_jobs.folder}/runs) = 2 ]; do sleep 0.1; done"
    assert list(map(answer, [tiny_jobs.submit(8, together), tiny_jobs.submit(9, together)])) == [8, 9]
    fault = f"{on_nodes(HANG)}; {tiny_jobs.at_gate}"
    builds = [tiny_jobs.submit(number, fault, fallback=True, worker_wait_s=60) for number in range(2)]
    eventually(lambda: len(tiny_jobs.runs()) == 4)
    cluster.head.kill()
    eventually(lambda: sum(run.node == "here" for run in tiny_jobs.runs()) == min(2, CORES))  # Side by side.
    tiny_jobs.open_gate()
    assert list(map(answer, builds)) == [0, 1]
    assert raycompile.stats().fallback_reasons == {"no_cluster": 2}

    cluster.start_head()
    assert uses_the_cluster_again(tiny_jobs)
    assert len(warnings_given()) == 1


@pytest.mark.slow
def test_the_users_process_outlives_the_head(tiny_jobs, new_cluster):
    """Ray ends its drivers a set time after the head has gone. Here that is 2 s, not 60."""
    soon = {"RAY_gcs_rpc_server_reconnect_timeout_s": "2"}
    tiny_jobs.address = (cluster := new_cluster(1, env=soon)).address
    script = "print(answer(tiny_jobs.submit(1)), flush=True); input();"
    script += "print(answer(tiny_jobs.submit(2, fallback=True)))"
    with subprocess.Popen(tiny_jobs.script(script), stdin=-1, stdout=-1, text=True) as user:
        assert user.stdout.readline() == "1\n"
        (sidecar,) = psutil.Process(user.pid).children()
        cluster.head.kill()
        eventually(lambda: not is_alive(sidecar))
        time.sleep(4)
        assert user.communicate("\n", 60)[0] == "2\n"
    assert user.returncode == 0


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.slow
def test_the_jobs_of_a_lost_node_move_to_another(tiny_jobs, new_cluster, fault):
    tiny_jobs.address = (cluster := new_cluster(0)).address
    nodes = {node.name: node for node in (cluster.add_node(1), cluster.add_node(1))}
    builds = [tiny_jobs.submit(number, tiny_jobs.at_gate) for number in range(3)]
    lost = tiny_jobs.running(0).node
    getattr(nodes[lost], fault)()
    tiny_jobs.open_gate()
    assert list(map(answer, builds)) == [0, 1, 2]
    assert tiny_jobs.runs(0)[-1].node in nodes.keys() - {lost}
    stats = raycompile.stats()
    assert (stats.compiled_remote, stats.compiled_local, stats.retries) == (3, 0, 1)


@pytest.mark.slow
def test_a_node_whose_memory_monitor_kills_every_worker_ends_no_job(tiny_jobs, new_cluster):
    tiny_jobs.address = (cluster := new_cluster(0)).address
    cluster.add_node(1, env={"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"})
    build = tiny_jobs.submit(7, on_nodes(HANG), fallback=True, worker_wait_s=20)
    assert answer(build) == 7
    assert raycompile.stats().compiled_local == 1
    log = "".join(file.read_text() for file in cluster.folder.glob("ray/session_latest/logs/raylet*.out"))
    assert "running low on memory" in log or "Killing" in log


@pytest.mark.slow
def test_an_empty_cluster_keeps_the_demand_for_a_later_node(tiny_jobs, new_cluster):
    tiny_jobs.address = (cluster := new_cluster(0)).address
    later = tiny_jobs.submit(1, priority=Priority.NEEDED, fallback=True)
    assert answer(tiny_jobs.submit(2, fallback=True)) == 2
    assert raycompile.stats().fallback_reasons == {"no_worker_yet": 1}
    with pytest.raises(raycompile.ClusterUnavailableError, match="worker_wait_s=2"):
        tiny_jobs.submit(3, worker_wait_s=2).result(60)

    node = cluster.add_node(1)
    assert answer(later) == 1
    assert [run.node for run in tiny_jobs.runs(1)] == [node.name]


@pytest.mark.slow
def test_on_a_busy_cluster_an_awaited_job_is_built_here(tiny_jobs, new_cluster):
    tiny_jobs.address = new_cluster(1).address
    with subprocess.Popen(tiny_jobs.script("answer(tiny_jobs.submit(1, tiny_jobs.at_gate))")) as other:
        tiny_jobs.running(1)
        assert answer(tiny_jobs.submit(2, fallback=True, worker_wait_s=60)) == 2
        tiny_jobs.open_gate()
    assert other.returncode == 0
    assert raycompile.stats().fallback_reasons == {"cluster_busy": 1}
    assert [run.node for run in tiny_jobs.runs(2)] == ["here"]


@pytest.mark.slow
def test_idle_workers_give_their_cpus_back_and_leave_no_files(tiny_jobs, new_cluster):
    tiny_jobs.address = (cluster := new_cluster(2)).address
    assert [answer(tiny_jobs.submit(number)) for number in range(3)] == [0, 1, 2]
    assert cluster.processes("ray::CompileActor")
    assert list(cluster.head.temp.glob("raycompile-build-*/*")) == []
    eventually(lambda: not cluster.processes("ray::CompileActor") + cluster.processes("raycompile.workers"))
    eventually(lambda: not list(cluster.head.temp.glob("raycompile-build-*")), 5)
    free = f"import ray; ray.init({cluster.address!r}); print(ray.available_resources()['CPU'])"
    assert subprocess.check_output([sys.executable, "-c", free], text=True).split()[-1] == "2.0"


@pytest.mark.slow
def test_a_guess_that_no_worker_takes_is_dropped(tiny_jobs, new_cluster, monkeypatch):
    monkeypatch.setattr("raycompile.client.client._KEEP_SPECULATIVE_S", 1.0)
    tiny_jobs.address = new_cluster(0).address
    guess, needed = (
        tiny_jobs.submit(int(rank), priority=rank) for rank in (Priority.SPECULATIVE, Priority.NEEDED)
    )
    eventually(guess.cancelled)
    assert (needed.done(), tiny_jobs.runs()) == (False, [])
