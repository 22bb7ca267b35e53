"""A cluster that is reached over the network must ask for a token."""

import json
import socket
import subprocess

import pytest

import raycompile
from raycompile.cluster.sidecar import authentication
from raycompile.cluster.sidecar.discovery import NoClusterError
from raycompile.jobs.protocol import ClusterSpec, Hello
from tests.support.cluster import LocalCluster, eventually, free_port
from tests.support.tiny_jobs import answer


def as_if_remote(address):
    """0.0.0.0 is no loopback address, yet Linux takes a connection to it to 127.0.0.1."""
    return address.replace("127.0.0.1", "0.0.0.0")


@pytest.fixture(scope="module")
def open_cluster():
    port = free_port()
    with LocalCluster(1, f"--ray-client-server-port={port}", env={"RAY_AUTH_MODE": "disabled"}) as running:
        running.client_port = port
        yield running


def test_one_without_is_refused_although_we_have_a_token(tiny_jobs, open_cluster, warnings_given, command):
    tiny_jobs.address = as_if_remote(open_cluster.address)
    with pytest.raises(raycompile.ClusterUnavailableError, match="has no authentication"):
        tiny_jobs.submit(1).result(60)
    assert answer(tiny_jobs.submit(2, fallback=True, worker_wait_s=60)) == 2
    assert raycompile.stats().fallback_reasons == {"no_cluster": 1}
    (warning,) = warnings_given()
    assert ("has no authentication" in warning, "allow_unauthenticated" in warning) == (True, True)
    assert [run.node for run in tiny_jobs.runs()] == ["here"]

    done = command("doctor", "--json", "--address", tiny_jobs.address)
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, "RAY_AUTH_MODE=token" in finding["fix"]) == (1, True)


def test_it_is_used_for_the_compiles_that_allow_it(tiny_jobs, open_cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    tiny_jobs.address = as_if_remote(open_cluster.address)
    assert answer(tiny_jobs.submit(1, allow_unauthenticated=True)) == 1
    assert "has no authentication" in str(tiny_jobs.submit(2).exception(60))
    assert [run.node for run in tiny_jobs.runs()] == [open_cluster.head.name]


def test_one_that_asks_for_a_token_is_used(tiny_jobs, cluster):
    assert answer(tiny_jobs.submit(1, address=as_if_remote(cluster.address))) == 1
    assert tiny_jobs.running(1).node == cluster.head.name


@pytest.mark.slow
@pytest.mark.parametrize("way_in", ["init", "submitted"])
def test_a_process_may_use_the_cluster_that_it_is_part_of(tiny_jobs, open_cluster, monkeypatch, way_in):
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    monkeypatch.setenv("RAY_ADDRESS", as_if_remote(open_cluster.address))
    if way_in == "submitted":  # As `ray job submit` starts a program.
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", '{"runtime_env": {}}')
    script = "import ray; ray.init()\n" * (way_in == "init") + "assert answer(tiny_jobs.submit(1)) == 1"
    subprocess.run(tiny_jobs.script(script), check=True, timeout=120)
    assert tiny_jobs.running(1).node == open_cluster.head.name


@pytest.mark.slow
def test_a_ray_client_address_is_checked_too(open_cluster, new_cluster):
    new_cluster(0, f"--ray-client-server-port={(port := free_port())}")
    for listening in (port, open_cluster.client_port):
        eventually(lambda it=listening: socket.socket().connect_ex(("127.0.0.1", it)) == 0)
    authentication.Check(f"ray://127.0.0.1:{port}").wait()
    with pytest.raises(NoClusterError, match="has no authentication"):
        authentication.Check(f"ray://127.0.0.1:{open_cluster.client_port}").wait()


def test_no_answer_is_no_proof_of_a_token():
    with pytest.raises(NoClusterError, match="cannot join"):
        authentication.Check(f"ray://127.0.0.1:{free_port()}").wait()


@pytest.mark.parametrize(
    ("address", "is_required"),
    [
        ("127.0.0.2:6379", False),
        ("ray://localhost:10001", False),
        ("[::1]:6379", False),
        ("192.0.2.1:6379", False),
        ("192.0.2.1:6380", True),
        ("ray://192.0.2.2:10001", True),
    ],
)
def test_only_loopback_and_its_own_cluster_are_exempt(address, is_required):
    """The addresses are only parsed."""
    assert authentication.is_required(address, Hello(ClusterSpec(), "192.0.2.1:6379", "{}")) is is_required
