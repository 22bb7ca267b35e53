import hashlib
import io
import json
import os
import re
import signal
import subprocess
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from raycompile.cli import main
from raycompile.jobs.store_spec import Name, StoreSpec
from raycompile.store import entry, notes
from raycompile.store.service import StoreService
from raycompile.store.store import Store, StoreError, path_of
from tests.support.cluster import eventually

NO_CAP = 2**62


def name(number, kind="kernels"):
    return Name(kind, hashlib.sha256(str(number).encode()).hexdigest())


def cache(command, location, *arguments):
    return CliRunner().invoke(main, ["cache", command, "--store", str(location), *map(str, arguments)])


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def test_format_1_stays_readable():
    data = bytes.fromhex(
        "5241594301000000006b2e63cda2409971dfb5ab4b0befbcd8d8f3c4561d"
        "1ecca8e6da4151481e3793485164047801cb4e2dca4bcd010008c90282"
    )
    assert entry.decode(name(0), data) == b"kernel"


@given(st.binary(max_size=200), st.data())
def test_any_flipped_bit_or_cut_is_damage(value, data):
    whole = entry.encode(name(0), value)
    at = data.draw(st.integers(0, len(whole) - 1))
    flipped = whole[:at] + bytes([whole[at] ^ 1 << data.draw(st.integers(0, 7))]) + whole[at + 1 :]
    assert entry.decode(name(0), whole) == value
    for key, damaged in ((name(0), flipped), (name(0), whole[:at]), (name(1), whole)):
        with pytest.raises(entry.DamagedError):
            entry.decode(key, damaged)


def test_the_first_stands_unless_it_is_damaged_or_replaced(location):
    store_service, spec = StoreService(), StoreSpec(location, True, NO_CAP)

    def after_putting(value, replace=False):
        store_service.put(spec, name(0), value, replace)
        return store_service.get(spec, [name(0), name(1)])

    assert after_putting(b"first") == after_putting(b"second") == [b"first", None]
    assert after_putting(b"third", replace=True) == [b"third", None]
    Store(location).write_encoded(name(0), b"damage")
    assert store_service.get(spec, [name(0)]) == [None]
    assert after_putting(b"fourth") == [b"fourth", None]


def test_entries_are_compressed_and_for_their_owner_alone(tmp_path):
    Store(str(root := tmp_path / "store")).put(name(0), bytes(100_000), NO_CAP)
    assert (root / path_of(name(0))).stat().st_size < 1000
    assert [path for path in (root, *root.rglob("*")) if path.stat().st_mode & 0o077] == []


WRITER = """
import sys
from tests.store.test_store import *
while True:
    Store(sys.argv[1]).put(name(0), sys.argv[2].encode() * 2**20, NO_CAP)
"""


def test_readers_see_only_whole_entries_among_writers_and_eviction(tmp_path):
    store, seen = Store(str(tmp_path)), []
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, tmp_path, letter]) for letter in "ab"]
    try:
        with ThreadPoolExecutor(1) as evictor:
            while len(seen) < 300 or len(set(seen)) < 3:
                evictor.submit(store.prune, 0 if len(seen) % 5 == 0 else NO_CAP)
                data = store.read_encoded(name(0))
                seen.append(data and entry.decode(name(0), data))
                time.sleep(0.005)
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert set(seen) == {None, b"a" * 2**20, b"b" * 2**20}


def test_a_writer_killed_midway_leaves_the_old_entry_and_its_litter_is_pruned(tmp_path):
    (store := Store(str(tmp_path))).put(name(0), b"old", NO_CAP)
    limit = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, (999, 999))"
    script = WRITER.replace("while True", f"{limit}\nwhile True")
    assert subprocess.run([sys.executable, "-c", script, tmp_path, "a"]).returncode == -signal.SIGXFSZ
    (partial,) = tmp_path.rglob("partial.*")
    assert (store.get(name(0)), store.prune(NO_CAP), partial.stat().st_size) == (b"old", 0, 999)
    os.utime(partial, (0, 0))
    store.prune(NO_CAP)
    assert not partial.exists()


def test_the_least_recently_used_go_first(tmp_path):
    store = Store(str(tmp_path))
    for number in range(4):
        store.put(name(number), os.urandom(1000), NO_CAP)
        os.utime(tmp_path / path_of(name(number)), (number, number))
    store.get(name(0))
    store.get(name(1), may_write=False)
    assert store.prune(2500) == 2
    assert [store.get(name(number)) is not None for number in range(4)] == [True, False, False, True]


def test_the_cap_is_kept_without_a_command(location):
    store_service, spec = StoreService(), StoreSpec(location, True, 10_000)
    for number in range(30):
        store_service.put(spec, name(number), os.urandom(1000), False)
    eventually(lambda: 0 < sum(file.size for _, file in Store(location).entries()) <= 10_000)


def test_a_newer_format_is_refused_and_left_whole(tmp_path):
    Store(str(tmp_path)).put(name(0), b"value", NO_CAP)
    (tmp_path / "FORMAT").write_text("2\n")
    before = contents(tmp_path)
    with pytest.raises(StoreError, match="has format 2"):
        StoreService().put(StoreSpec(str(tmp_path), True, 1), name(1), b"", True)
    for command in ("clear", "prune", "verify", "info"):
        result = cache(command, tmp_path)
        assert (result.exit_code, "Upgrade raycompile" in result.output) == (1, True)
    assert contents(tmp_path) == before


def test_the_commands(location, tmp_path):
    store = Store(location)
    for number, kind in enumerate(["kernels", "kernels", "tuning", "graphs"]):
        store.put(name(number, kind), b"value", NO_CAP)
    store.write_encoded(name(0), b"damage")
    assert cache("verify", location).exit_code == 1
    assert "3 entries, and left out 1" in cache("export", location, tmp_path / "warm.tar").output
    assert [cache("verify", location, *flag).exit_code for flag in (["--repair"], [])] == [0, 0]
    cache("clear", location, "tuning")
    assert [line.split()[1] for line in cache("info", location).output.splitlines()[1:-1]] == [
        "1",
        "0",
        "1",
        "0",
        "0",
    ]
    assert "Removed 2" in cache("prune", location, "--max-gb", "1e-9").output
    assert "Imported 3" in cache("import", location, tmp_path / "warm.tar").output
    assert store.get(name(2, "tuning")) == b"value"


def test_clear_leaves_other_files_in_the_folder(tmp_path):
    Store(str(tmp_path)).put(name(0), b"value", NO_CAP)
    (tmp_path / "v1" / "notes.txt").write_text("mine")
    assert (cache("clear", tmp_path).exit_code, cache("prune", tmp_path).exit_code) == (0, 0)
    assert sorted(file.name for file in contents(tmp_path)) == ["CAP", "FORMAT", "notes.txt"]


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ([("../escaped", b"x"), ("END", b"2\n")], "not an entry"),
        ([(path_of(name(1)), b"x"), ("END", b"2\n")], "fails its checksum"),
        ([(path_of(name(1)), None), ("END", b"2\n")], "not a plain file"),
        ([], "cut short"),
    ],
)
def test_import_checks_everything_before_it_writes(tmp_path, members, words):
    sound = [("FORMAT", b"1\n"), (path_of(name(0)), entry.encode(name(0), b"value"))]
    with tarfile.open(file := tmp_path / "bad.tar", "w") as archive:
        for path, data in sound + members:
            member = tarfile.TarInfo(path)
            member.size, member.type = (0, tarfile.SYMTYPE) if data is None else (len(data), tarfile.REGTYPE)
            archive.addfile(member, io.BytesIO(data or b""))
    result = cache("import", tmp_path / "store", file)
    assert (result.exit_code, words in result.output) == (1, True)
    assert list(tmp_path.iterdir()) == [file]


def test_ls(location):
    store = Store(location)
    for number, kind in enumerate(["kernels", "graphs"]):
        store.put(name(number, kind), os.urandom(2000 * number), NO_CAP)
    (listed,) = json.loads(cache("ls", location, "Graphs", "--json").output)["entries"]
    assert listed.pop("age_s") < 60
    assert listed == {
        "kind": "graphs",
        "key": name(1).key,
        "bytes": len(store.read_encoded(name(1, "graphs"))),
        **dict.fromkeys(["function", "namespace", "torch", "gpu"], ""),
    }
    table = cache("ls", location).output
    assert re.search(r"(?m)^graphs +[0-9a-f]{16} +2,0\d\d +\d+ s$", table)
    assert len(table.splitlines()) == 3


@pytest.mark.parametrize("command", [["verify"], ["export", "out.tar"]])
def test_a_store_that_is_not_there_does_not_pass(location, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cache(command[0], location, *command[1:])
    assert (result.exit_code, "There is no store at" in result.stderr, os.listdir()) == (1, True, [])


def test_graphs_are_listed_by_what_they_are_and_by_job(tmp_path):
    store = Store(str(tmp_path))
    about = [("Llama", "ci", "2.11.0", "NVIDIA H100"), ("\x1b[2Jloss", "ann", "2.14.1", "NVIDIA H200")]
    for number, it in enumerate(about):
        store.put(name(number, "graphs"), b"graph", NO_CAP)
        store.put(name(number, "notes"), notes.GraphNote(*it).encode(), NO_CAP)
    store.put(name(2), b"kernel", NO_CAP)
    store.put(*notes.job_list("nightly", [name(1, "graphs"), name(2)]), NO_CAP)

    def listed(*filters):
        return sorted(
            it["function"][-5:]
            for it in json.loads(cache("ls", tmp_path, "--json", *filters).stdout)["entries"]
        )

    assert listed() == ["", "Jloss", "Llama"]
    assert listed("--function", "llama") == listed("--namespace=ci") == listed("--torch=2.11") == ["Llama"]
    assert (listed("--gpu", " h200"), listed("--gpu=h200", "--torch=2.11")) == (["Jloss"], [])
    assert listed("--job", "nightly") == ["", "Jloss"]
    assert "?[2Jloss, ann, 2.14.1, NVIDIA H200" in cache("ls", tmp_path).stdout
    assert "It has 'nightly'" in cache("export", tmp_path, "--job", "nighty", tmp_path / "out").stderr
