"""`raycompile doctor` and `raycompile status`, on real clusters."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import can_hide_folders, eventually, free_port


def failed(done):
    return [finding for finding in json.loads(done.stdout)["findings"] if not finding["is_ok"]]


@pytest.mark.slow
def test_doctor_passes_a_machine_with_no_cluster(command):
    done = command("doctor")
    assert done.returncode == 0, done.stdout
    assert "a private instance is used" in done.stdout
    assert "and it runs here" in done.stdout


@pytest.mark.skipif(not can_hide_folders(), reason="needs mount namespaces")
@pytest.mark.slow
def test_doctor_names_the_node_that_differs_and_the_store_that_fails(command, new_cluster, tmp_path):
    (compiler := tmp_path / "g++-mine").symlink_to(shutil.which("g++"))
    cluster = new_cluster(1)
    cluster.add_node(1, hidden=[tmp_path])
    env = {"CXX": str(compiler), "RAYCOMPILE_STORE": "/proc/store"}
    done = command("doctor", "--json", "--address", cluster.address, **env)
    store, node = failed(done)
    assert (done.returncode, store["subject"], node["subject"][-3:]) == (1, "store", "C++")
    assert "it has compiler none, and the job needs" in node["detail"]
    assert "Install the same compiler" in node["fix"]


def test_doctor_says_how_to_fix_a_setting_or_a_connection(command, cluster):
    for env, fix in [
        ({"RAYCOMPILE_FALLBACK": "perhaps"}, "Correct that value"),
        ({"RAYCOMPILE_ADDRESS": f"127.0.0.1:{free_port()}"}, "ray start --head"),
        ({"RAYCOMPILE_ADDRESS": cluster.address, "RAY_AUTH_TOKEN": "wrong"}, "auth_token"),
    ]:
        done = command("doctor", "--json", **env)
        assert (done.returncode, [fix in finding["fix"] for finding in failed(done)]) == (1, [True])


def test_status_shows_work_in_flight(command, tiny_jobs, cluster):
    tiny_jobs.address = cluster.address
    tiny_jobs.submit(1).result(120)
    builds = [tiny_jobs.submit(number, tiny_jobs.at_gate, max_workers=1) for number in (2, 3)]
    tiny_jobs.running(2)

    def status():
        found = json.loads(command("status", "--json", "--address", cluster.address).stdout)
        return found if found["clients"][-1]["counts"] else None

    found = eventually(status)
    assert found["queue"] == {"running": 1, "queued": 1}
    assert (found["clients"][-1]["open_jobs"], found["clients"][-1]["counts"]) == (2, {"compiled_remote": 1})
    assert [actor["state"] for actor in found["actors"]].count("building") == 1
    assert (len(found["nodes"]), found["store"]["location"].startswith(str(cluster.folder))) == (1, True)
    done = command("status", RAYCOMPILE_ADDRESS=cluster.address)
    assert (done.returncode, "building" in done.stdout) == (0, True)
    assert command("status", RAYCOMPILE_ADDRESS=cluster.address, RAYCOMPILE_STORE="s4://x").returncode == 1
    tiny_jobs.open_gate()
    assert all(build.exception(120) is None for build in builds)


@pytest.mark.slow
def test_status_finds_a_private_instance_and_starts_none(command, tiny_jobs, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", str(tiny_jobs.folder))  # Other tests have private instances too.
    done = command("status", "--json")
    assert (done.returncode, "no private instance" in json.loads(done.stdout)["error"]) == (1, True)
    tiny_jobs.submit(1).result(120)
    assert json.loads(command("status", "--json").stdout)["is_private"]


def test_help_imports_nothing_slow():
    script = "import sys, raycompile.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "ray", "triton", "rich", "jinja2", "fsspec"} & set(modules)
