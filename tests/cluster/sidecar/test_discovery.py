"""Finding a cluster, and what is said when there is none to be had."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import socket
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest

import raycompile
from raycompile.cluster.sidecar import discovery
from raycompile.jobs.protocol import ClusterSpec, Hello
from raycompile.jobs.toolchain import Toolchain
from tests.support.cluster import eventually, free_port
from tests.support.tiny_jobs import answer


def test_a_cluster_from_ray_start_is_found(tiny_jobs, cluster, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", cluster.client_env["RAY_TMPDIR"])
    assert answer(tiny_jobs.submit(7)) == 7
    assert tiny_jobs.running(7).node == cluster.head.name


def test_a_cluster_file_of_another_user_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as head:
        address = f"127.0.0.1:{head.getsockname()[1]}"
        (tmp_path / "ray" / "ray_current_cluster").write_text(address)
        assert discovery.find(Hello(ClusterSpec(), None, "{}")) == address
        monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
        assert discovery.find(Hello(ClusterSpec(), None, "{}")) is None
        with pytest.raises(discovery.NoClusterError, match="belongs to another user"):
            discovery.find(Hello(ClusterSpec("auto"), None, "{}"))


def test_ray_address_is_followed(tiny_jobs, cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    assert answer(tiny_jobs.submit(7)) == 7
    assert tiny_jobs.running(7).node == cluster.head.name


@pytest.mark.slow
def test_a_ray_client_address_works(tiny_jobs, new_cluster):
    cluster = new_cluster(1, f"--ray-client-server-port={(port := free_port())}")
    eventually(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
    for _ in range(3):  # Ray's server for a new client sometimes dies as it forks (ray-project/ray#63202).
        build = tiny_jobs.submit(7, address=f"ray://127.0.0.1:{port}")
        if "Initialization failure from server" not in str(build.exception()):
            break
        raycompile.shutdown()
    assert answer(build) == 7
    assert tiny_jobs.running(7).node == cluster.head.name


@pytest.mark.slow
def test_work_asked_inside_a_capturing_placement_group_is_scheduled(tiny_jobs, new_cluster):
    """As in a Ray Tune trial, whose group has no room for anything else."""
    cluster = new_cluster(2)
    script = f"""
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside
ray.init({cluster.address!r}, runtime_env={{"env_vars": {{"PYTHONPATH": os.getcwd()}}}})
group = ray.util.placement_group([{{"CPU": 1}}])
@ray.remote(num_cpus=1, scheduling_strategy=Inside(group, placement_group_capture_child_tasks=True))
def trial(folder):
    return answer(TinyJobs(folder).submit(7))
assert ray.get(trial.remote(tiny_jobs.folder)) == 7
"""
    subprocess.run(tiny_jobs.script(script), check=True, timeout=120)
    assert tiny_jobs.running(7).node == cluster.head.name


def _dead_address(tiny_jobs, cluster, monkeypatch):
    tiny_jobs.address = f"127.0.0.1:{free_port()}"
    return f"nothing answers at {tiny_jobs.address}"


def _silent_address(tiny_jobs, cluster, monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    timer = threading.Timer(60, listener.close)
    timer.daemon = True
    timer.start()
    tiny_jobs.address = f"127.0.0.1:{listener.getsockname()[1]}"
    return f"the cluster at {tiny_jobs.address} did not let us join"


def _wrong_token(tiny_jobs, cluster, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
    return "token"


def _other_ray(tiny_jobs, cluster, monkeypatch):
    """The sidecar gets an installation of Ray that has another version number."""

    real, copy = Path(importlib.util.find_spec("ray").origin).parent, tiny_jobs.folder / "site" / "ray"
    copy.mkdir(parents=True)
    for part in real.iterdir():
        if part.name not in ("_version.py", "__pycache__"):
            (copy / part.name).symlink_to(part)
    (copy / "_version.py").write_text('version = "2.99.0"\ncommit = "0"\n')
    monkeypatch.syspath_prepend(copy.parent)
    return rf"(?s){importlib.metadata.version('ray')}.*2\.99\.0"


def _other_python(tiny_jobs, cluster, monkeypatch):
    """The sidecar's interpreter gives another patch version."""
    version = "import collections, sys; fields = 'major minor micro releaselevel serial'\n"
    version += "sys.version_info = collections.namedtuple('V', fields)(*sys.version_info[:2], 99, 'final', 0)"
    (tiny_jobs.folder / "sitecustomize.py").write_text(version)
    monkeypatch.setenv("PYTHONPATH", str(tiny_jobs.folder))
    return rf"(?s)Python: {platform.python_version()}.*Python: 3\.\d+\.99"


def _other_torch(tiny_jobs, cluster, monkeypatch):
    tiny_jobs.toolchain = replace(
        tiny_jobs.toolchain, facts=(*tiny_jobs.toolchain.facts, ("torch", "1.13.0"))
    )
    return r"it has torch 2\.\d+.*, and the job needs 1\.13\.0"


@pytest.mark.parametrize(
    "fault", [_dead_address, _silent_address, _wrong_token, _other_ray, _other_python, _other_torch]
)
def test_without_fallback_the_error_names_the_cause(tiny_jobs, cluster, monkeypatch, fault):
    tiny_jobs.address = cluster.address
    with pytest.raises(raycompile.ClusterUnavailableError, match=fault(tiny_jobs, cluster, monkeypatch)):
        tiny_jobs.submit(7).result(60)
    assert tiny_jobs.runs() == []


@pytest.mark.parametrize("fault", [_dead_address, _wrong_token])
def test_with_fallback_there_is_one_warning(tiny_jobs, cluster, monkeypatch, warnings_given, fault):
    tiny_jobs.address = cluster.address
    cause = fault(tiny_jobs, cluster, monkeypatch)
    assert [answer(tiny_jobs.submit(n, fallback=True, worker_wait_s=60)) for n in range(3)] == [0, 1, 2]
    assert raycompile.stats().fallback_reasons == {"no_cluster": 3}
    (warning,) = warnings_given()
    assert cause in warning


@pytest.mark.slow
def test_nodes_without_the_compiler_get_no_job(tiny_jobs, new_cluster, warnings_given):
    tiny_jobs.address = (cluster := new_cluster(0)).address
    cluster.add_node(1, hidden=[tiny_jobs.folder])
    assert answer(tiny_jobs.submit(1, fallback=True, worker_wait_s=60)) == 1
    assert raycompile.stats().fallback_reasons == {"no_matching_node": 1}
    (warning,) = warnings_given()
    assert "it has compiler none, and the job needs" in warning

    fit = cluster.add_node(1)
    numbers = iter(range(2, 10_000))
    eventually(
        lambda: answer(tiny_jobs.submit(next(numbers), fallback=True)) and raycompile.stats().compiled_remote
    )
    assert {run.node for run in tiny_jobs.runs()} == {"here", fit.name}


@pytest.mark.slow
def test_two_versions_of_torch_are_served_side_by_side(tiny_jobs, cluster):
    tiny_jobs.address, builds = cluster.address, []
    for number in (1, 2):
        (torch := tiny_jobs.folder / f"site{number}" / "torch").mkdir(parents=True)
        (torch / "version.py").write_text(f"__version__ = '9.{number}'\n")
        places = replace(tiny_jobs.toolchain.asker, torch=str(torch))
        tiny_jobs.toolchain = Toolchain.describe("cpp", ["compiler", "torch"], {}, places)
        builds.append(tiny_jobs.submit(7))
    assert list(map(answer, builds)) == [7, 7]
    assert (raycompile.stats().compiled_remote, len({run.builder for run in tiny_jobs.runs()})) == (2, 2)


@pytest.mark.slow
def test_two_releases_share_a_cluster_and_the_first_may_exit(tiny_jobs, new_cluster):

    tiny_jobs.address = (cluster := new_cluster(2)).address
    other = shutil.copytree(os.path.dirname(raycompile.__file__), tiny_jobs.folder / "other" / "raycompile")
    with open(other / "__init__.py", "a") as file:
        file.write('__version__ = "9.9.9"\n')
    script = tiny_jobs.script(
        "assert raycompile.__version__ == '9.9.9'; assert answer(tiny_jobs.submit(1)) == 1"
    )
    subprocess.run(script, cwd=other.parent, env={**os.environ, "PYTHONPATH": os.getcwd()}, check=True)
    subprocess.run(tiny_jobs.script("assert answer(tiny_jobs.submit(2)) == 2"), check=True)
    coordinators = cluster.processes("ray::Coordinator")
    assert len(coordinators) == 2
    assert answer(tiny_jobs.submit(3)) == 3
    assert cluster.processes("ray::Coordinator") == coordinators
