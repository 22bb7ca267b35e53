"""Kernels pass through the store, between processes and clusters."""

import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest

import raycompile
from raycompile.client import registry
from raycompile.jobs.protocol import ClusterSpec
from raycompile.jobs.questions import Prefetch
from raycompile.jobs.store_spec import StoreSpec
from raycompile.store.store import Store
from tests.support.cluster import UNSHARE, can_hide_folders, eventually, free_port
from tests.support.tiny_jobs import SEGFAULT, answer, sidecars

CAP = 10**9


def served():
    stats = raycompile.stats()
    return stats.compiled_remote, stats.cache_hits


def test_another_cluster_builds_nothing(tiny_jobs, cluster, location):
    for address in (cluster.address, "local"):
        assert answer(tiny_jobs.submit(7, address=address, store=StoreSpec(location, True, CAP))) == 7
        raycompile.shutdown()
    assert (served(), len(tiny_jobs.runs())) == ((1, 1), 1)


@pytest.mark.slow
def test_no_private_instance_starts_while_the_store_has_every_answer(
    tiny_jobs, cluster, tmp_path, monkeypatch
):
    monkeypatch.setenv("SLURM_JOB_ID", str(tmp_path))  # It is to share no other test's instance.
    spec = StoreSpec(str(tmp_path / "store"), True, CAP)
    tiny_jobs.submit(7, address=cluster.address, store=spec).result(120)
    raycompile.shutdown()
    tiny_jobs.submit(7, address="local", store=spec).result(120)
    (sidecar,) = sidecars()
    with pytest.raises(TimeoutError):
        eventually(sidecar.children, 2)
    tiny_jobs.submit(8, address="local", store=spec).result(120)
    assert sidecar.children()


@pytest.mark.slow
def test_a_slow_write_outlasts_the_goodbye_to_the_cluster(tiny_jobs, cluster, s3_url, monkeypatch):
    from moto.s3.models import S3Backend

    put = S3Backend.put_object
    monkeypatch.setattr(S3Backend, "put_object", lambda *args, **how: time.sleep(1) or put(*args, **how))
    assert answer(tiny_jobs.submit(7, address=cluster.address, store=StoreSpec(s3_url, True, CAP))) == 7
    raycompile.shutdown()
    assert len(list(Store(s3_url).entries())) == 1


@pytest.mark.slow
def test_by_default_it_is_on_the_head_and_outlives_the_cluster(tiny_jobs, new_cluster):
    tiny_jobs.address = (cluster := new_cluster(1)).address
    spec = StoreSpec("", True, CAP)
    assert answer(tiny_jobs.submit(7, store=spec)) == 7
    raycompile.shutdown()
    assert len(list(cluster.folder.glob(".cache/raycompile/store/v1/kernels/*/*"))) == 1
    cluster.head.kill()
    cluster.start_head()
    assert (answer(tiny_jobs.submit(7, store=spec)), served()) == (7, (1, 1))


@pytest.mark.slow
def test_damage_is_repaired_and_a_read_only_client_writes_nothing(tiny_jobs, cluster, tmp_path):
    tiny_jobs.address, spec = cluster.address, StoreSpec(str(tmp_path / "store"), True, CAP)

    def build(number, spec):
        assert answer(tiny_jobs.submit(number, store=spec)) == number
        raycompile.shutdown()
        return list(Path(spec.location).glob("v1/kernels/*/*"))

    (file,) = build(7, spec)
    file.write_bytes(file.read_bytes()[:-1])
    build(7, spec)
    assert raycompile.stats().cache_hits == 0
    assert build(7, replace(spec, may_write=False)) == build(8, replace(spec, may_write=False)) == [file]
    assert raycompile.stats().cache_hits == 1


@pytest.mark.slow
def test_a_fault_is_never_stored_and_a_local_build_is(tiny_jobs, new_cluster, cluster, tmp_path):
    spec = StoreSpec(str(tmp_path / "store"), True, CAP)
    assert tiny_jobs.submit(7, SEGFAULT, address=cluster.address, store=spec).exception(120)
    assert answer(tiny_jobs.submit(8, address=new_cluster(0).address, store=spec, fallback=True)) == 8
    eventually(lambda: list(tmp_path.glob("store/v1/kernels/*/[0-9a-f]*")))
    raycompile.shutdown()
    assert (len(list(tmp_path.glob("store/v1/kernels/*/*"))), raycompile.stats().compiled_local) == (1, 1)


@pytest.mark.skipif(not can_hide_folders(), reason="needs mount namespaces")
@pytest.mark.slow
def test_a_full_disk_fails_no_build_and_keeps_no_half_entry(tiny_jobs, tmp_path):
    (store := tmp_path / "store").mkdir()
    script = f"""
from raycompile.jobs.store_spec import StoreSpec
from tests.support.cluster import eventually
noise = "char noise[] = {{%s}};" % ",".join(str(byte % 128) for byte in os.urandom(50_000))
assert answer(tiny_jobs.submit(1, extra=noise, store=StoreSpec("{store}", True, {CAP}))) == 1
eventually(lambda: raycompile.stats().fallback_reasons == {{"store_unavailable": 1}})
assert sorted(file.name for file in Path("{store}").rglob("*") if file.is_file()) == ["CAP", "FORMAT"]
"""
    small = [*UNSHARE, "sh", "-ec", 'mount -t tmpfs -o size=16k none "$0"; exec "$@"', store]
    done = subprocess.run([*small, *tiny_jobs.script(script)], capture_output=True, text=True)
    assert (done.returncode, "No space left" in done.stderr) == (0, True), done.stderr


@pytest.mark.parametrize("fault", ["not a folder", "unwritable", "newer", "unreachable", "unknown scheme"])
@pytest.mark.slow
def test_a_store_in_trouble_fails_no_build(
    tiny_jobs, cluster, tmp_path, warnings_given, request, monkeypatch, fault
):
    (tmp_path / "FORMAT").write_text("2\n")
    places = {
        "not a folder": tmp_path / "FORMAT",
        "unwritable": "/proc/store",
        "newer": tmp_path,
        "unknown scheme": "s4://x",
    }
    if fault == "unreachable":
        places[fault] = request.getfixturevalue("s3_url")
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    spec = StoreSpec(str(places[fault]), True, CAP)
    assert [answer(tiny_jobs.submit(number, address=cluster.address, store=spec)) for number in (1, 2)] == [
        1,
        2,
    ]
    (warning,) = eventually(warnings_given)
    assert "going on without the store" in warning
    assert served() == (2, 0)


@pytest.mark.slow
def test_a_missing_timing_starts_the_private_instance_so_that_ranks_can_agree(tiny_jobs, tmp_path):
    store, client = StoreSpec(str(tmp_path / "store"), True, CAP), registry.client_for(ClusterSpec("local"))
    client.call(Prefetch(store, (store.name("tuning", "missing"),))).result(60)
    eventually(lambda: client.is_up)


def test_it_is_read_and_written_while_the_cluster_is_down(tiny_jobs, location):
    tiny_jobs.address, spec = f"127.0.0.1:{free_port()}", StoreSpec(location, True, CAP)
    assert answer(tiny_jobs.submit(7, store=spec, fallback=True)) == 7
    eventually(lambda: list(Store(location).entries()))
    raycompile.shutdown()
    assert answer(tiny_jobs.submit(7, store=spec)) == 7
    assert (served(), len(tiny_jobs.runs()), raycompile.stats().kernel_ms_avoided > 0) == ((0, 1), 1, True)
