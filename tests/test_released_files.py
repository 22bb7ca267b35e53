"""Files that the first release wrote. tests/report has one of its recordings."""

from pathlib import Path

from raycompile.jobs.store_spec import KINDS, StoreSpec
from raycompile.store.store import Store

RELEASED = Path(__file__).with_name("support") / "released"


def test_an_export_is_imported_whole(command, tmp_path):
    assert command("cache", "import", RELEASED / "export1.tar", "--store", tmp_path).returncode == 0
    spec, store = StoreSpec(str(tmp_path), may_write=False, max_bytes=0), Store(str(tmp_path))
    assert [store.get(spec.name(kind, "key")) for kind in KINDS] == [kind.encode() for kind in KINDS]


def test_a_saved_job_is_replayed(command):
    done = command("replay", RELEASED / "kernel.job")
    assert "Built kernel_7" in done.stdout, done.stderr
