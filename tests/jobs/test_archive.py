import json

import pytest

from raycompile.jobs.archive import ArchiveError, Destination, install, pack


def entry(folder):
    return Destination(str(folder / "cache" / "HASH"), triton_index="__grp__k.json")


def test_a_triton_entry_gets_an_index_of_local_paths(tmp_path):
    install(pack({"k.cubin": b"binary", "k.json": b"{}"}), entry(tmp_path))
    (folder,) = (tmp_path / "cache").iterdir()
    paths = json.loads((folder / "__grp__k.json").read_text())["child_paths"]
    assert paths == {name: str(folder / name) for name in ("k.cubin", "k.json")}


def test_two_builds_are_never_mixed(tmp_path):
    for content in (b"first", b"second"):
        install(pack({"k.cubin": content, "k.json": content}), entry(tmp_path))
    assert {file.read_bytes() for file in tmp_path.glob("cache/*/k.*")} == {b"first"}


@pytest.mark.parametrize("name", ["../escaped", "{}/escaped", "a/../../escaped", ".."])
def test_a_name_cannot_leave_the_folder(tmp_path, name):
    with pytest.raises(ArchiveError, match="not a plain name"):
        install(pack({"k.json": b"{}", name.format(tmp_path): b"x"}), entry(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_a_damaged_result_installs_nothing(tmp_path):
    whole = pack({"k.cubin": bytes(range(256)) * 9})
    for damaged in (whole[:-30], whole[:60] + bytes([whole[60] ^ 1]) + whole[61:]):
        with pytest.raises(ArchiveError, match="damaged"):
            install(damaged, entry(tmp_path))
    assert list(tmp_path.iterdir()) == []
