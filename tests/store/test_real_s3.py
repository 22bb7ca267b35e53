"""Against SeaweedFS, a real S3 server that enforces credentials."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from raycompile.jobs.store_spec import Name, StoreSpec
from raycompile.store import entry
from raycompile.store.files import Bucket, ServiceError
from raycompile.store.service import StoreService
from raycompile.store.store import Store
from tests.support.cluster import eventually, free_port

SERVER = shutil.which("weed", path=f"{os.environ['PATH']}:{os.path.dirname(sys.prefix)}/s3/bin")
pytestmark = pytest.mark.skipif(SERVER is None, reason="needs SeaweedFS: make s3-server")

CAP = 10**10
RIGHTS = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    users = [
        {"name": name, "credentials": [{"accessKey": name, "secretKey": name}], "actions": actions}
        for name, actions in RIGHTS.items()
    ]
    (folder / "users.json").write_text(json.dumps({"identities": users}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [
        SERVER,
        "server",
        "-s3",
        "-s3.config=users.json",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
    ]
    command += [
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=64",
        *(f"-{it}={port}" for it, port in ports.items()),
    ]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        yield f"http://127.0.0.1:{ports['s3.port']}"
        server.kill()


@pytest.fixture
def log_in(endpoint, monkeypatch):
    import s3fs

    def log_in(user):
        access = {"ACCESS_KEY_ID": user, "SECRET_ACCESS_KEY": user, "DEFAULT_REGION": "us-east-1"}
        for name, value in {**access, "ENDPOINT_URL": endpoint, "EC2_METADATA_DISABLED": "true"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()

    def has_bucket():
        try:
            s3fs.S3FileSystem().makedirs("bucket", exist_ok=True)
        except Exception:  # The server is still starting.
            return False
        return True

    log_in("writer")
    eventually(has_bucket)
    yield log_in
    s3fs.S3FileSystem.clear_instance_cache()


def name(prefix, number=0):
    return Name("kernels", f"{prefix}{number:062x}")


def test_a_hit_only_reads_however_old_the_entry_is(log_in, monkeypatch):
    url = "s3://bucket/hits"
    with monkeypatch.context() as patch:
        patch.setattr(entry, "time", type("LastYear", (), {"time": staticmethod(lambda: 1)}))
        Store(url).put(name("00"), b"value", CAP)
    before = Store(url).read_encoded(name("00"))
    for user in ("writer", "reader"):
        log_in(user)
        assert StoreService().get(StoreSpec(url, True, CAP), [name("00"), name("01")]) == [b"value", None]
        assert Store(url).read_encoded(name("00")) == before
    with pytest.raises(ServiceError, match="PermissionError"):
        Store(url).put(name("01"), b"value", CAP)


def test_a_write_prunes_only_its_share_of_the_keys(log_in, monkeypatch):
    monkeypatch.setattr("raycompile.store.store._LEAST_SHARE_BYTES", 1)
    store, listed, walk = Store("s3://bucket/pruned"), [], Bucket.walk
    for it in (name("00"), name("10"), name("f0"), name("01"), name("01", 1)):
        store.put(it, os.urandom(1000), CAP)
    monkeypatch.setattr(Bucket, "walk", lambda bucket, path: listed.append(path[-2:]) or walk(bucket, path))
    assert store.prune_near(name("00"), 16 * 1500) == 2
    assert {prefix[1] for prefix in listed} == {"0"}
    assert sorted(it.key[1] for it, _ in store.entries()) == ["0", "1", "1"]
