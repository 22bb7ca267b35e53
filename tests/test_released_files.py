"""Files that earlier releases wrote. tests/report has one of their recordings."""

from importlib import metadata
from pathlib import Path

import pytest

from raycompile.jobs import replay_file
from raycompile.jobs.store_spec import StoreSpec
from raycompile.store.store import Store

RELEASED = Path(__file__).with_name("support") / "released"


def test_an_export_is_imported_whole(command, tmp_path):
    assert command("cache", "import", RELEASED / "export1.tar", "--store", tmp_path).returncode == 0
    spec, store = StoreSpec(str(tmp_path), may_write=False, max_bytes=0), Store(str(tmp_path))
    kinds = "kernels", "tuning", "graphs", "probes"
    assert [store.get(spec.name(kind, "key")) for kind in kinds] == [kind.encode() for kind in kinds]


@pytest.mark.parametrize("name", ["kernel.job", "kernel2.job"])
def test_a_saved_job_is_replayed(command, name):
    """The first has a `path` fact and a class that has moved. The second has a `content of` fact."""
    done = command("replay", RELEASED / name)
    assert "Built kernel_7" in done.stdout, done.stderr


@pytest.mark.skipif(not metadata.version("torch").startswith("2.14."), reason="it holds that torch's objects")
def test_a_saved_graph_is_replayed(command):
    """It names classes that have moved, and is one job for what are now three."""
    done = command("replay", RELEASED / "graph.job")
    assert "Built graph 0/0" in done.stdout, done.stderr


def test_a_saved_job_opens_in_a_later_version_and_not_in_an_earlier_one(monkeypatch):
    monkeypatch.setattr(replay_file, "__version__", "0.10.0.dev1")
    monkeypatch.delattr("raycompile.jobs.toolchain.Places")
    assert replay_file.load(RELEASED / "kernel.job").name == "kernel_7"
    monkeypatch.setattr(replay_file, "__version__", "0.0.9")
    with pytest.raises(replay_file.NotAJobError, match=r"needs raycompile 0\.1\.0 or later"):
        replay_file.load(RELEASED / "kernel.job")
